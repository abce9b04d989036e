"""Puts altered copies of a failed case to its target, to see what the failure depends on."""

import bisect
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from conformance.checking import traits
from conformance.checking.agreement import Change
from conformance.checking.runner import check_case
from conformance.protocol.case import Case, Request
from conformance.protocol.judge import Result
from conformance.suite.tolerances import with_expectations
from conformance.targets.target import Target


def _without(*keys: str) -> Change:
    return lambda request: {key: value for key, value in request.items() if key not in keys}


def _without_reloads(request: Request) -> Request:
    return request | {"steps": [step | {"reload": False} for step in request["steps"]]}


def _contiguous(request: Request) -> Request:
    return _without("layout")(request) | {"transposed": None}


# For each circumstance that a request can do without: words for that, and the change.
REMOVALS: dict[str, tuple[str, Change]] = {
    traits.RELOAD: ("without the reload", _without_reloads),
    traits.VIEW: ("with contiguous arrays", _contiguous),
    traits.REUSE: ("with fresh gradient buffers", _without("reuses_gradients")),
    traits.MAXIMIZE: ("without maximize", _without("maximize")),
    traits.GROUPS: ("without groups", _without("groups")),
}


def has_wrong_values(result: Result) -> bool:
    """Whether anything other than a gradient is beyond its tolerance."""
    return any(not path.startswith("gradients.") for path in result.wrong)


class Bench:
    """The targets of a check, still open, and the cases as they are recorded."""

    def __init__(self, targets: Iterable[Target], cases: Iterable[Case]) -> None:
        self.targets = {target.name: target for target in targets}
        self.cases = {case.id: case for case in cases}

    def rerun(self, result: Result, change: Change) -> Result:
        """The same target's verdict on the same case with a changed request."""
        case = self.cases[result.case.id]
        changed = with_expectations(replace(case, request=change(case.request)))
        return check_case(self.targets[result.target], changed)

    def first_wrong_step(self, result: Result) -> tuple[int, Result]:
        """The fewest steps after which a failed case goes wrong, and the verdict on those."""
        count = len(result.case.request["steps"])

        @cache
        def after(steps: int) -> Result:
            if steps == count:
                return result
            return self.rerun(result, lambda request: request | {"steps": request["steps"][:steps]})

        def is_wrong(steps: int) -> bool:
            # An overwritten gradient in step 1 must not hide the step at which the values part.
            if has_wrong_values(result) and after(steps).outputs:
                return has_wrong_values(after(steps))
            return after(steps).status != "passed"

        # Most faults show at once. After that, a run that has gone wrong is taken to stay so.
        first = 1 if is_wrong(1) else bisect.bisect(range(count), False, 2, key=is_wrong)
        return first, after(first)
