"""Finds an implementation's switches from its outputs alone."""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from conformance.checking import runner
from conformance.checking.diagnosis import fits, fitting_dialects
from conformance.protocol.judge import Result
from conformance.protocol.requests import with_switches
from conformance.targets.target import Target
from refopt.rule import Rule, rules


@dataclass(frozen=True)
class Identity:
    """What probing one rule found.

    Attributes:
        switches: The value of each switch that the probes settle. None if no setting fits.
        libraries: Those that have the same switches.
        same_defaults: Those of them whose default hyperparameters fit too.
    """

    rule: str
    switches: dict[str, Any] | None
    libraries: list[str]
    same_defaults: list[str]


def identify(target: Target) -> list[Identity]:
    """Probe every rule that the target supports. What it says of its own dialect is ignored."""
    target.like = None
    # Only runs from a fresh state show the mathematics, whatever the target keeps as its state.
    probes = [
        case
        for case in runner.select(dtype="float32")
        if case.subject in rules() and not case.pinned and case.request["state"] is None
    ]
    identities = []
    for name, alike in itertools.groupby(probes, key=lambda case: case.subject):
        results = [_values_only(runner.check_case(target, case)) for case in alike if _plain(case)]
        if results := [result for result in results if result.outputs]:
            identities.append(_identity(rules()[name], results))
    return identities


def _plain(case: Any) -> bool:
    """Whether a case is about the rule, and not about memory layout or cancellation."""
    return not case.request["transposed"] and not case.id.endswith("/near-rim")


def _values_only(result: Result) -> Result:
    values = {path: a for path, a in result.outputs.items() if path.startswith("parameters.")}
    return replace(result, outputs=values)


def _identity(kind: type[Rule[Any]], results: list[Result]) -> Identity:
    loud = [result for result in results if not result.case.id.endswith(("defaults", "magnitudes"))]
    options: dict[str, set[Any]] = {}
    for row in kind.DIALECTS.values():
        for name, value in row.items():
            if isinstance(value, bool | str):
                options.setdefault(name, {getattr(kind, name)}).add(value)
    settings = [
        dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())
    ]
    fitting = [
        switches for switches in settings if fits(loud, partial(with_switches, switches=switches))
    ]
    libraries = fitting_dialects(kind.__name__, loud)
    fitting += [kind.like(library).settings() for library in libraries]
    settled = {name: fitting[0][name] for name in options if len({s[name] for s in fitting}) == 1}
    return Identity(
        kind.__name__,
        settled if fitting else None,
        libraries,
        fitting_dialects(kind.__name__, results),
    )
