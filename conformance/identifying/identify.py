"""Probes a target, and puts together the declarations that explain its outputs."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from conformance import cases as catalogue
from conformance.checking import runner
from conformance.checking.agreement import fits
from conformance.identifying.evidence import precision_of
from conformance.identifying.search import Search, Settings, defaults_of
from conformance.protocol.case import Case, Request
from conformance.protocol.declaration import OWN_DIALECT, Declaration
from conformance.protocol.declaring import dialects, subjects, switches
from conformance.protocol.judge import Result
from conformance.protocol.requests import with_switches
from conformance.suite.restating import request_for
from conformance.suite.tolerances import with_expectations
from conformance.targets.target import Target
from refopt.registry import rules


@dataclass(frozen=True)
class Identity:
    """What probing one subject found.

    Attributes:
        declaration: What it should declare. Without a fit, that is only its names.
        fits: Whether some dialect and settings reproduce most of its outputs.
        libraries: Those whose switches and defaults fit with no change.
        withheld: For each setting that fits but is not declared, the reason.
        failures: The ids of the cases that fail under the declaration.
    """

    subject: str
    declaration: Declaration
    fits: bool = True
    libraries: list[str] = field(default_factory=list)
    withheld: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


Progress = Callable[[list[Any], str], Iterable[Any]]


def identify(target: Target, progress: Progress = lambda items, _: items) -> list[Identity]:
    """Probe every subject that the target supports. Of what it declares, only the names count."""
    by_subject = defaultdict(list)
    for case in runner.select():
        if case.subject in subjects() and not case.pinned and not target.lacks(case):
            by_subject[case.subject].append(case)
    found = {
        subject: (_rotary if subject == "Rotary" else _rule)(target, subject, by_subject[subject])
        for subject in progress(list(by_subject), "Probing")
    }
    ranking = _ranking(list(found.values()))
    nearest = [_nearest(options, ranking) for options in found.values() if options]
    return [_verified(target, identity) for identity in progress(nearest, "Checking")]


def _ranking(found: list[list[Identity]]) -> list[str]:
    """The dialects, the nearest over all rules first, since a library mostly follows one."""

    def distance(like: str) -> int:
        sizes = [{i.declaration.like: len(i.declaration.settings) for i in own} for own in found]
        return sum(own.get(like, own.get(OWN_DIALECT, 0)) for own in sizes)

    return sorted(dict.fromkeys(["torch", OWN_DIALECT, *dialects()]), key=distance)


def _nearest(options: list[Identity], ranking: list[str]) -> Identity:
    def distance(identity: Identity) -> tuple[int, int]:
        declaration = identity.declaration
        return len(declaration.settings), ranking.index(declaration.like or OWN_DIALECT)

    plain = [i.declaration.like for i in options if not i.declaration.settings and not i.withheld]
    libraries = [like for like in plain if like and like != OWN_DIALECT]
    return replace(min(options, key=distance), libraries=libraries)


@contextmanager
def _declaring(target: Target, subject: str, own: Declaration, probing: bool) -> Iterator[None]:
    """Within this block the target declares only this. In a probe it is left to its defaults."""
    before = target.like, target.declarations, target.own_defaults
    target.like, target.declarations = None, {subject: own}
    target.own_defaults |= probing
    try:
        yield
    finally:
        target.like, target.declarations, target.own_defaults = before


def _names_of(target: Target, subject: str) -> Declaration:
    declared = target.declaration(subject)
    return Declaration(arguments=declared.arguments, moments=declared.moments)


def _verified(target: Target, identity: Identity) -> Identity:
    """The identity with the verdict of the real check, which also shows overwritten gradients."""
    subject, declaration = identity.subject, identity.declaration
    failed = _failing(target, declaration, [c for c in runner.select() if c.subject == subject])
    overwriting = replace(declaration, overwrites_gradients=True)
    if (
        failed
        and identity.fits
        and len(left := _failing(target, overwriting, failed)) < len(failed)
    ):
        declaration, failed = overwriting, left
    return replace(identity, declaration=declaration, failures=[case.id for case in failed])


def _failing(target: Target, declaration: Declaration, cases: list[Case]) -> list[Case]:
    with _declaring(target, cases[0].subject, declaration, probing=False):
        asked = [case for case in cases if not case.pinned]
        return [case for case in asked if runner.check_case(target, case).status == "failed"]


def _rotary(target: Target, subject: str, cases: list[Case]) -> list[Identity]:
    """It has so few switches that each declaration can be put to the check itself."""
    options = {name: values for name, values in switches(subject).items() if name != "angles"}
    usual = {"pairing": "halves", "side": "first"}
    candidates = [
        Declaration(
            settings={k: v for k, v in zip(options, values, strict=True) if usual.get(k) != v},
            precision=precision,
        )
        for precision in ((), ("float32-angles",))
        for values in itertools.product(*options.values())
    ]
    candidates.sort(key=lambda candidate: len(candidate.settings))
    counts = [len(_failing(target, candidate, cases)) for candidate in candidates]
    if min(counts) > len(cases) // 3:
        return [Identity(subject, Declaration(), fits=False)]
    return [Identity(subject, candidates[counts.index(min(counts))])]


def _rule(target: Target, rule: str, cases: list[Case]) -> list[Identity]:
    """For each dialect, what the target would declare on top of it. Nothing, without a probe."""
    names, probes = _names_of(target, rule), [case for case in cases if _is_probe(case)]
    if not probes:
        return []
    with _declaring(target, rule, names, probing=True):
        basis = replace(precision_of(target, rule), **names.stated())
    with _declaring(target, rule, basis, probing=True):
        prober = _Prober(target, rule, probes)
        found = prober.settings()
        if found is None:
            return [Identity(rule, names, fits=False)]
        withheld = prober.doubts(*found)
    options = []
    for like in (OWN_DIALECT, *rules()[rule].DIALECTS):
        own = prober.on_top_of(like, *found)
        # A dialect must not bring a doubted setting back, and TOML cannot say None.
        if own is not None and withheld.keys() <= own.keys() and None not in own.values():
            kept = {name: value for name, value in own.items() if name not in withheld}
            options.append(
                Identity(rule, replace(basis, like=like, settings=kept), True, [], withheld)
            )
    return options or [Identity(rule, names, False, [], withheld)]


def _is_probe(case: Case) -> bool:
    """Whether a case shows the mathematics alone: not the state's form, a layout or a size."""
    request = case.request
    unusual = ("state", "transposed", "layout", "groups", "reuses_gradients", "maximize")
    return (
        case.dtype == "float32"
        and not any(request.get(key) for key in unusual)
        and not any(step["reload"] for step in request["steps"])
        and not case.is_large
        and len(request["parameters"]) < 8
        and not case.id.endswith("/near-rim")
    )


class _Prober:
    """Finds the settings of one rule. Its target must be left to its own defaults meanwhile."""

    def __init__(self, target: Target, rule: str, probes: list[Case]) -> None:
        self.target, self.rule, self.switches = target, rule, switches(rule)
        self.probes = sorted(probes, key=lambda case: len(case.request["steps"]))
        plain = [case for case in self.probes if case.id.endswith(("/defaults", "/magnitudes"))]
        self.at_defaults = plain[-2:]
        numbers = [name for name in defaults_of(rule, OWN_DIALECT) if name not in self.switches]
        self.told = [name for name in numbers if target.declares(rule, name)]
        self.fixed = [name for name in numbers if name not in self.told]
        # With every number given that it takes, the outputs show the switches alone.
        self.results = self.answers(self.probes, self.told)

    def answers(self, probes: list[Case], given: Iterable[str], **chosen: Any) -> list[Result]:
        """The target's parameters after these probes, in which these settings are given too."""
        results = []
        for case in probes:
            request = with_switches(case.request, chosen)
            more = {name for name in (*given, *chosen) if request["settings"].get(name) is not None}
            request |= {"given": sorted({*request["given"], *more})}
            result = runner.check_case(self.target, replace(case, request=request))
            values = {k: a for k, a in result.outputs.items() if k.startswith("parameters.")}
            results += [replace(result, outputs=values)] if values else []
        return results

    def settings(self) -> tuple[str, Settings] | None:
        """A dialect and every setting, which together reproduce two thirds of the probes."""
        found = self._switches() if self.results else None
        if found is None:
            return None
        like, settings = found
        for name in self.told:
            others = [other for other in self.told if other != name]
            results = self.answers(self.at_defaults, others)
            if tuned := Search(self.rule, results).tuned(like, settings, [name]):
                settings, self.results = tuned, self.results + results
        return like, settings

    def _switches(self) -> tuple[str, Settings] | None:
        search, most_misses = Search(self.rule, self.results), len(self.results) // 3
        if nearest := search.nearest(most_misses):
            like, changed = nearest
            return like, defaults_of(self.rule, like) | changed
        # A number that it cannot be told may have a value that no dialect has.
        few = Search(self.rule, self.answers(self.at_defaults, self.told))
        start = defaults_of(self.rule, OWN_DIALECT)
        tuned = few.tuned(OWN_DIALECT, start, [*self.fixed, *self.switches])
        if tuned and search.misses(OWN_DIALECT, tuned) <= most_misses:
            return OWN_DIALECT, tuned
        return None

    def on_top_of(self, like: str, found_like: str, found: Settings) -> Settings | None:
        """The fewest settings with which this dialect does as well as what was found."""
        search = Search(self.rule, self.results)
        explained = Search(
            self.rule, [r for r in self.results if search.reproduces(found_like, found, r)]
        )
        row = defaults_of(self.rule, like)
        own = {name: value for name, value in found.items() if row[name] != value}
        if explained.misses(like, own, 1):
            return None
        for name in list(own):
            fewer = {other: value for other, value in own.items() if other != name}
            own = own if explained.misses(like, fewer, 1) else fewer
        return own

    def doubts(self, like: str, found: Settings) -> dict[str, str]:
        """For each switch that would only excuse a bug, why that is so."""
        doubts = {}
        for name in (self.on_top_of(OWN_DIALECT, like, found) or {}).keys() & self.switches.keys():
            usual = defaults_of(self.rule, OWN_DIALECT)[name]
            known = [defaults_of(self.rule, other)[name] for other in rules()[self.rule].DIALECTS]
            says = f"{name}={found[name]!r} fits, but"
            if name == "shared_step" and not self._rests(like, found):
                doubts[name] = f"{says} it moves a parameter that has no gradient"
            elif self.target.declares(self.rule, name):
                if not self._obeys(like, found, name, usual):
                    doubts[name] = f"{says} it takes {name} and does not obey {usual!r}"
            elif found[name] not in known and (id := self._mistake(like, found, {name: usual})):
                doubts[name] = f"{says} no known library has that, and it is the mistake {id}"
        return doubts

    def _rests(self, like: str, found: Settings) -> bool:
        """Zeros for a gradient that comes late look like a shared count. For one that ends, not."""
        ending = [
            replace(case, request=case.request | {"steps": case.request["steps"][::-1]})
            for case in self.probes
            if "missing-gradient" in case.needs
        ]
        results = self.answers(list(map(with_expectations, ending[:1])), self.told)
        return not Search(self.rule, results).misses(like, found)

    def _obeys(self, like: str, found: Settings, name: str, value: Any) -> bool:
        free = [case for case in self.probes if name not in case.request["given"]]
        told, left = (self.answers(free, self.told, **chosen) for chosen in ({name: value}, {}))
        misses = [Search(self.rule, results).misses(like, found) for results in (told, left)]
        return misses[0] <= misses[1]

    def _mistake(self, like: str, found: Settings, usual: Settings) -> str | None:
        """A catalogued mistake that does the same to the usual setting."""
        search = Search(self.rule, self.results)
        explained = [r for r in self.results if search.reproduces(like, found, r)]

        def request(case: Case, _: Request) -> Request:
            return request_for(case, like, found | usual)

        for id in dict.fromkeys(id for case in self.probes for id in case.catches):
            with catalogue.catalogue()[id].planted():
                if all(fits([result], partial(request, result.case)) for result in explained):
                    return id
        return None
