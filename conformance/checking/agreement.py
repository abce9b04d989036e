"""Whether the reference, changed in some way, gives the output that a target gave."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from conformance.checking.tensors import shapes_of
from conformance.protocol.case import Case, Request
from conformance.protocol.judge import Result, expectations, judge, shares
from conformance.suite.spreading import spread
from conformance.suite.tolerances import outputs
from refopt.arrays import Array

Change = Callable[[Request], Request]

# A candidate's values are not those that a case's tolerance was derived for, so its own rounding
# is allowed for: this share of how far each element is from its expected value,
LEEWAY = 1e-3
# and this share of the furthest, for an element in which large terms happen to cancel.
SHARED_LEEWAY = 1e-5
TENSOR_COST = 1000  # the reference takes as long to start on a tensor as to step so many elements
BUDGET = 600_000  # elements of large cases that are stepped to confirm one candidate


def cost(case: Case) -> int:
    """About how many elements the reference steps for this case."""
    elements = sum(math.prod(shape) + TENSOR_COST for shape in shapes_of(case).values())
    return elements * len(case.request.get("steps", [None]))


def affordable(results: Iterable[Result]) -> list[Result]:
    """All small cases and the cheapest large ones, with the cheap ones first."""
    chosen, spent = [], 0
    for result in sorted(results, key=lambda result: cost(result.case)):
        spent += cost(result.case) * result.case.is_large
        if spent <= BUDGET or not result.case.is_large:
            chosen.append(result)
    return chosen


def outputs_for(request: Request, change: Change | None = None) -> dict[str, Any]:
    """What the reference now replies, or nothing if the change breaks it on this request."""
    try:
        return outputs(change(request) if change else request)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return {}


def fits(results: Sequence[Result], change: Change | None = None) -> bool:
    """Whether the reference, as it now is, gives the outputs of all these results."""
    return bool(results) and all(_fits(result, change) for result in results)


def _fits(result: Result, change: Change | None) -> bool:
    case = spread(result.case)
    candidate = outputs_for(case.request, change)
    # A large case that passed keeps no outputs. They were the expected ones.
    return reproduces(candidate, result) if result.outputs else _passes(candidate, case)


def explained(failed: Sequence[Result], change: Change | None = None) -> set[str]:
    """The failures that the reference now shares, unless it often goes wrong in other ways.

    It may do so in one case of three, since the target may have a second bug on top.
    """
    ids: set[str] = set()
    otherwise = 0
    for result in failed:
        candidate = outputs_for(result.case.request, change)
        if _passes(candidate, result.case):
            continue
        if reproduces(candidate, result):
            ids.add(result.case.id)
        elif (otherwise := otherwise + 1) > len(ids) + 1:
            break
    return ids if len(ids) >= 2 * otherwise else set()


def _passes(candidate: dict[str, Any], case: Case) -> bool:
    return judge("", case, candidate, reads_state=False).status == "passed"


def reproduces(candidate: dict[str, Any], result: Result) -> bool:
    """Whether these outputs are the result's. Gradients count only if the candidate changes one."""
    expected = expectations(result.case)
    gradients = {path for path in result.outputs if path.startswith("gradients.")}
    intact = all(np.array_equal(candidate.get(p, ()), expected[p]["value"]) for p in gradients)
    return all(
        path in candidate and _agree(got, np.asarray(candidate[path]), expected[path])
        for path, got in result.outputs.items()
        if not (intact and path in gradients)
    )


def _agree(got: Array, candidate: Array, expected: dict[str, Any]) -> bool:
    if got.shape != candidate.shape or (expected["dtype"] and got.dtype != candidate.dtype):
        return False
    is_narrow = got.dtype.name in ("bfloat16", "float16")
    spacing = float(ml_dtypes.finfo(got.dtype).eps) if is_narrow else 0
    got, candidate = got.astype(np.float64), candidate.astype(np.float64)
    with np.errstate(all="ignore"):
        away = np.nan_to_num(abs(candidate - np.asarray(expected["value"], float)), posinf=0)
        tolerance = LEEWAY * away + SHARED_LEEWAY * np.max(away, initial=0)
        tolerance += 2.0 * expected["tolerance"] + spacing * abs(candidate) * (away > 0)
    both_lost = ~np.isfinite(got) & ~np.isfinite(candidate)
    return bool(
        np.all(both_lost | (shares(got, candidate, np.nan_to_num(tolerance, posinf=0)) <= 1))
    )
