"""A target that finds out for itself what the optimizers that it wraps can do."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from conformance.protocol.case import Reply, Request
from conformance.protocol.declaring import Declared
from conformance.targets.arguments import Arguments, find_arguments, keywords, settings_to_pass
from conformance.targets.names import rule_in_name
from conformance.targets.probe import StateAccess, find_state, probe_request
from conformance.targets.state import StatefulRun
from conformance.targets.target import Target
from refopt.registry import rule_named
from refopt.rule import Rule

Make = Callable[..., Any]
# From a request, or that of one of its groups, to the keywords for the constructor.
Keywords = Callable[[Request], dict[str, Any]]
# What can be asked of any optimizer in a library whose arrays have strides and can be written to.
WITH_VIEWS = {"any-rank", "reload", "missing-gradient", "groups", "empty-tensor", "mixed-dtypes"}
WITH_VIEWS |= {"layout", "reused-gradients"}
FOR_MATRICES = {"Muon", "NorMuon", "Shampoo", "SOAP"}
MATRIX, VECTOR = (8, 16), (24,)


@dataclass(frozen=True)
class Findings:
    """What a wrapper has learned of one optimizer."""

    arguments: Arguments
    state: StateAccess
    features: frozenset[str]


class Wrapper(Target):
    """The base of the targets for a library's optimizer classes. A subclass writes `start`.

    Args:
        classes: One class whose name tells its rule, or several by the names of their rules.
            Anything that is called like such a class will do.
        like: The dialect to judge them by.
        state: Set and read their state where that is possible. Otherwise they are judged on the
            parameters alone.
        declarations: For each rule, where the class differs from refopt on purpose.
        own_defaults: Pass only the settings that a case chose, so that the classes' defaults are
            checked against the dialect's.
        without: For each rule, features that are not to be checked, such as "float16".
    """

    FEATURES: ClassVar[set[str]] = set()
    reads_names: Collection[str] = ("arguments", "moments")

    def __init__(
        self,
        classes: Make | Mapping[str, Make],
        like: str | None = None,
        name: str = "custom",
        device: str | None = None,
        state: bool = True,
        *,
        declarations: Declared | None = None,
        own_defaults: bool = False,
        without: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        if not isinstance(classes, Mapping):
            classes = {rule_in_name(classes): classes}
        self.classes = {rule_named(rule).__name__: make for rule, make in classes.items()}
        self.name, self.like, self.state, self.own_defaults = name, like, state, own_defaults
        self.declarations = declarations or {}
        self.without = {rule_named(rule).__name__: set(f) for rule, f in (without or {}).items()}
        self.other_subjects: dict[str, set[str]] = {}
        self._found: dict[str, tuple[object, Findings]] = {}
        self.require_device(device)

    def start(self, request: Request, keywords: Keywords) -> StatefulRun:
        """A new optimizer for the request, before any step."""
        raise NotImplementedError

    def context(self, request: Request) -> contextlib.AbstractContextManager[Any]:
        """What must be in force during a run."""
        return contextlib.nullcontext()

    @property
    def supports(self) -> Mapping[str, frozenset[str]]:  # type: ignore[override]
        """It follows from the findings, so `without` and `other_subjects` are what changes it."""
        found = {rule: self.findings(rule).features for rule in self.classes}
        return MappingProxyType(found | {k: frozenset(v) for k, v in self.other_subjects.items()})

    def declares(self, subject: str, feature: str) -> bool:
        if subject in self.classes:
            return feature in self.findings(subject).features
        return feature in self.other_subjects.get(subject, ())

    def remarks(self, subject: str) -> list[str]:
        access = self.findings(subject).state if subject in self.classes else StateAccess()
        return [access.remark] if access.remark else []

    def findings(self, rule: str) -> Findings:
        """Worked out when first asked for, and again after the declaration has changed."""
        conditions = (self.declaration(rule), self.own_defaults, self.device)
        if rule not in self._found or self._found[rule][0] != conditions:
            self._found[rule] = conditions, self._examine(rule)
        return self._found[rule][1]

    def run(self, request: Request) -> Reply:
        findings = self.findings(request["rule"])
        form = findings.state.form
        with self.context(request):
            run = self.start(request, self._keywords(findings.arguments))
            if form and request["state"]:
                form.write(run)
            return run.finish() | ({"state": form.read(run)} if form else {})

    def arguments_of(self, rule: Rule[Any]) -> Arguments:
        """The settings that the class for this rule takes."""
        name, request = type(rule).__name__, probe_request(rule, (), [MATRIX])

        def attempt(passed: dict[str, Any]) -> bytes:
            return self.start(request, lambda _: passed).finish()["parameters"]["w0"].tobytes()

        return find_arguments(self.classes[name], rule, self.declaration(name).arguments, attempt)

    def _keywords(self, arguments: Arguments) -> Keywords:
        return lambda request: keywords(arguments, settings_to_pass(request, self.own_defaults))

    def _declared_rule(self, name: str) -> Rule[Any]:
        kind, declaration = rule_named(name), self.declaration(name)
        dialect = (declaration.like or "").lower()
        rule = kind.like(dialect) if dialect in kind.DIALECTS else kind()
        return replace(rule, **declaration.settings)

    def _examine(self, name: str) -> Findings:
        rule = self._declared_rule(name)
        with self.context(probe_request(rule, (), [MATRIX])), np.errstate(all="ignore"):
            arguments = self.arguments_of(rule)

            def start(request: Request) -> StatefulRun:
                return self.start(request, self._keywords(arguments))

            def runs(request: Request) -> bool:
                try:
                    start(request).finish()
                except Exception:
                    return False
                return True

            forms = {"cautious-rescaled"} if "cautious" in arguments else set()
            features = (self.FEATURES | arguments.keys() | forms) - self.without.get(name, set())
            plain, both = (probe_request(rule, arguments, [MATRIX, s]) for s in (MATRIX, VECTOR))
            group = {"parameters": ["w1"], "lr_scale": 0.5, "settings": {}}
            # A class need not take vectors if its rule is for matrices, nor take groups.
            optional = {"any-rank": both} if name in FOR_MATRICES else {}
            optional |= {"groups": plain | {"groups": [group]}} if "groups" in features else {}
            if runs(plain):
                features -= {feature for feature, trial in optional.items() if not runs(trial)}
            access = StateAccess()
            if self.state:
                probe = both if "any-rank" in features else plain
                access = find_state(start, probe, self.declaration(name).moments)
        features = (features | access.features) - self.without.get(name, set())
        return Findings(arguments, access, frozenset(features))
