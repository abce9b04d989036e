"""Names what a failing target does: a catalogued mistake, or another library's dialect.

A mistake is named only if it reproduces the target's output on every case that the target passed,
and on most of the failed ones that it changes: there may be a second bug on top.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from conformance import cases
from conformance.protocol.case import Case, Request
from conformance.protocol.judge import Result, judge, shares
from conformance.protocol.requests import in_dialect
from conformance.suite.mistakes import Mistake
from conformance.suite.tolerances import outputs
from refopt.arrays import Array
from refopt.rule import blank_state_of, rules

# A candidate's values are not those that a case's tolerance was derived for, so its own rounding
# is allowed for: this share of how far it is from the expected value.
LEEWAY = {"float64": 1e-9, "float32": 1e-3, "bfloat16": 2**-6, "float16": 2**-9}


@dataclass(frozen=True)
class Diagnosis:
    """What fits the failures of one target on one subject.

    Attributes:
        mistakes: Ids in the catalogue, those that explain most first.
        unexplained: The ids of the failed cases that nothing explains.
    """

    target: str
    subject: str
    mistakes: list[str]
    dialects: list[str]
    unexplained: list[str]

    def __str__(self) -> str:
        lines = [f"{id}: {cases.catalogue()[id].description}" for id in self.mistakes]
        lines += [f"It follows {name}'s dialect: try --like {name}" for name in self.dialects]
        if lines and (left := self.unexplained):
            lines.append(f"Nothing known explains {len(left)} more, such as {left[0]}.")
        return "\n".join(lines) or "No known mistake or dialect fits this output."


def diagnose(results: Iterable[Result]) -> list[Diagnosis]:
    """One diagnosis for each target and subject that has wrong values."""
    by_subject = defaultdict(list)
    for result in results:
        if result.outputs:
            by_subject[result.target, result.case.subject].append(result)
    return [
        _diagnosis(*key, alike)
        for key, alike in by_subject.items()
        if any(result.status == "failed" for result in alike)
    ]


def _diagnosis(target: str, subject: str, results: list[Result]) -> Diagnosis:
    failed = [r for r in results if r.status != "passed" and not fits([r])]
    passed = [result for result in results if result not in failed]
    # A wrong candidate is soonest found out by a short case.
    failed.sort(key=lambda result: len(result.case.request.get("steps", ())))
    explained = {}
    for mistake in _within_reach(failed):
        with mistake.planted():
            if (ids := _explained(failed)) and (not passed or fits(passed)):
                explained[mistake.id] = ids
    named = {id for result in failed for id in result.case.catches}
    mistakes = [
        id for id, ids in explained.items() if not any(ids < more for more in explained.values())
    ]
    mistakes.sort(key=lambda id: (-len(explained[id]), id not in named))
    dialects = fitting_dialects(subject, results) if failed else []
    left = [r.case.id for r in failed if not any(r.case.id in ids for ids in explained.values())]
    return Diagnosis(target, subject, mistakes, dialects, [] if dialects else left)


def _within_reach(failed: list[Result]) -> list[Mistake]:
    """The mistakes in functions that these cases call. No other can explain them."""
    called, previous = set(), sys.getprofile()
    blank_state_of.cache_clear()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
    try:
        for result in failed:
            _outputs(result.case.request)
    finally:
        sys.setprofile(previous)
    return [m for m in cases.catalogue().values() if inspect.unwrap(m.function).__code__ in called]


def _explained(failed: list[Result]) -> set[str]:
    """The failures that the reference now shares, unless it often goes wrong in other ways."""
    ids: set[str] = set()
    otherwise = 0
    for result in failed:
        candidate = _outputs(result.case.request)
        if _reproduces(candidate, result):
            ids.add(result.case.id)
        elif judge("", result.case, candidate, reads_state=False).status != "passed":
            otherwise += 1
            if otherwise > len(ids) + 1:
                break
    return ids if len(ids) > otherwise else set()


def fitting_dialects(subject: str, results: Sequence[Result]) -> list[str]:
    """The dialects that give this output."""
    names = rules()[subject].DIALECTS if subject in rules() else ()
    free = [result for result in results if not result.case.pinned]
    return [name for name in names if fits(free, partial(in_dialect, dialect=name))]


def fits(results: Sequence[Result], change: Callable[[Request], Request] | None = None) -> bool:
    """Whether the reference, as it now is, gives the outputs of all these results."""
    requests = (change(r.case.request) if change else r.case.request for r in results)
    return bool(results) and all(map(_reproduces, map(_outputs, requests), results))


def _outputs(request: Request) -> dict[str, Any]:
    try:
        return outputs(request)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return {}  # a mistake may break the reference on cases that it was not made for


def _reproduces(candidate: dict[str, Any], result: Result) -> bool:
    return all(
        path in candidate and _agree(got, np.asarray(candidate[path]), result.case, path)
        for path, got in result.outputs.items()
    )


def _agree(got: Array, candidate: Array, case: Case, path: str) -> bool:
    expected = case.expected.get(path, {"value": 0, "tolerance": 0, "dtype": None})
    if got.shape != candidate.shape or (expected["dtype"] and got.dtype != candidate.dtype):
        return False
    got, candidate = got.astype(np.float64), candidate.astype(np.float64)
    with np.errstate(all="ignore"):
        away = np.max(np.nan_to_num(abs(candidate - expected["value"]), posinf=0), initial=0)
        tolerance = 2.0 * expected["tolerance"] + LEEWAY[case.dtype] * away
    both_lost = ~np.isfinite(got) & ~np.isfinite(candidate)
    return bool(np.all(both_lost | (shares(got, candidate, tolerance) <= 1)))
