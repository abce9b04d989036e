"""What an implementation must offer in order to be checked."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace

from conformance.protocol.case import Case, Reply, Request
from conformance.protocol.declaration import Declaration
from conformance.protocol.declaring import OTHERS, Declarations, Declared, read_declarations
from conformance.protocol.requests import FIRST_RULES, LATER_FEATURES, later_settings
from refopt.registry import rules


class CannotRunError(Exception):
    """The check cannot start, so there is no verdict."""


class UnsupportedError(Exception):
    """A target declines a request. For something that it declared, that is a failure."""


class Target:
    """An implementation under test. Subclass it, set `supports` and write `run`.

    Attributes:
        like: The dialect to judge it by. None is refopt's own.
        declarations: Where it differs from refopt on purpose: the path of a TOML file, or what
            such a file holds. A table may be a `Declaration`. See docs/declarations.md.
        reads_names: Which of a declaration's "arguments" and "moments" it acts on.
        own_defaults: Have a wrapper pass only the settings that a case chose.
        sample: Patterns over ids. If `hasten` has set any, the check runs only those cases.
        compiles_slowly: Have `refopt check` spread the subjects over several processes.
        supports: For each subject, such as "Adam", its features. "*" stands for all of either,
            except those that are younger than protocol 1. See `protocol.requests`.
    """

    name: str = "custom"
    version: str = ""
    device: str = "cpu"
    like: str | None = None
    declarations: Declared | None = None
    reads_names: Collection[str] = ()
    own_defaults: bool = False
    sample: Collection[str] = ()
    compiles_slowly: bool = False
    supports: Mapping[str, Collection[str]] = {}

    _read_from: object = ()

    def run(self, request: Request) -> Reply:
        """Answer one request, as docs/protocol.md says. Arrays are NumPy's."""
        raise NotImplementedError

    def hasten(self) -> None:
        """Leave out what is slow and adds little, and say so in `version`."""

    def close(self) -> None:
        """Release what the target holds."""

    def declare(self, source: Declared) -> None:
        """Add declarations, which override its own. Raise if it cannot act on one of them."""
        for declaration in read_declarations(source).values():
            for key in declaration.stated().keys() & {"arguments", "moments"}:
                if key not in self.reads_names:
                    raise ValueError(
                        f"{self.name} is sent refopt's names and translates them itself, "
                        f"so {key} cannot be declared for it"
                    )
        self.declarations = read_declarations(source, below=self._declared())

    def declaration(self, subject: str) -> Declaration:
        """What it has declared for this subject. Without a dialect there, `like` applies."""
        declared = self._declared()
        own = declared.get(subject, declared[OTHERS])
        return replace(own, like=own.like or self.like)

    def _declared(self) -> Declarations:
        """`declarations` is read when it is first needed, and again after it has changed."""
        if isinstance(self.declarations, Declarations):
            return self.declarations
        if self._read_from != self.declarations:
            self._read = read_declarations(self.declarations or {})
            self._read_from = copy.deepcopy(self.declarations)
        return self._read

    def declaration_for(self, case: Case) -> Declaration:
        """The one that a case is judged by. A case of clipping takes its steps with a rule."""
        return self.declaration(case.request.get("rule", case.subject))

    def claims(self, subject: str) -> bool:
        """Whether the subject is in `supports`, by its name or as "*"."""
        supports = self.supports
        if subject in supports or "*" not in supports:
            return subject in supports
        return subject in FIRST_RULES or subject not in rules() or "every-rule" in supports["*"]

    def lacks(self, case: Case) -> list[str]:
        """What the case needs and the target has not declared."""
        if not self.claims(case.subject):
            return [case.subject]
        missing = [need for need in case.needs if not self.declares(case.subject, need)]
        return [need for need in missing if not self._has_fixed(need, case)]

    def _has_fixed(self, setting: str, case: Case) -> bool:
        """Whether it has declared as its own the very value that the case chooses."""
        own = self.declaration_for(case).settings
        if setting not in own:
            return False
        groups = case.request.get("groups") or ()
        tables = [case.request["settings"], *(group["settings"] for group in groups)]
        chosen = [table[setting] for table in tables if setting in table]
        return all((tuple(v) if isinstance(v, list) else v) == own[setting] for v in chosen)

    def declares(self, subject: str, feature: str) -> bool:
        """Whether the target has this feature for this subject."""
        features = self.supports.get(subject, self.supports.get("*", ()))
        return feature in features or (
            "*" in features and feature not in later_settings(subject) | LATER_FEATURES
        )

    def remarks(self, subject: str) -> list[str]:
        """Sentences for the report on how this subject was checked."""
        return []

    def require_device(self, device: str | None) -> None:
        """Raise if a device was asked for and the target runs on another."""
        if device and device != self.device.split()[0] and (device, self.device) != ("gpu", "cuda"):
            raise CannotRunError(f"{self.name} runs on {self.device}, not on {device}")
