"""Finds the simplest case that a function fails, and the call in which it first goes wrong."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.checking.agreement import cost
from conformance.checking.experiments import Bench
from conformance.protocol.judge import Result, mismatch_in
from conformance.targets.function import Call, FunctionTarget

# Most rules have these cases, whose numbers are easy to read.
PLAINEST = ("/first-step", "/trajectory")


@dataclass(frozen=True)
class Value:
    """One number of the parameter or of its state, around the call that goes wrong."""

    name: str
    before: float
    got: float
    expected: float
    is_wrong: bool


@dataclass(frozen=True)
class Parting:
    """The first call of a case that goes wrong.

    Attributes:
        step: Its place among the steps of the case, from 1.
        index: The element of x that `values` are about. There are none if the call raised.
    """

    step: int
    call: Call
    index: tuple[int, ...]
    values: list[Value]


def simplest(results: Iterable[Result]) -> Result:
    """The result whose case has the least going on."""

    def complexity(result: Result) -> tuple[bool, bool, int, int]:
        case = result.case
        features = {*case.needs} - {*case.request["given"], "float32"}
        return not case.id.endswith(PLAINEST), case.is_large, len(features), cost(case)

    return min(results, key=complexity)


def parting_in(failed: Result, target: FunctionTarget, bench: Bench) -> Parting | None:
    """Where the function raised or first gave a wrong number, if it did either."""
    if not (failed.wrong or failed.traceback):
        return None
    step, early = bench.first_wrong_step(failed)
    calls = target.latest_calls(early.case.request)
    if not calls:
        return None
    wrong = [path for path in early.wrong if path.split(".")[1] in calls]
    if not wrong:
        return Parting(step, [*calls.values()][-1], (), [])
    # A wrong moment is the cause of a wrong parameter, so it decides which element is shown.
    first = min(wrong, key=lambda path: not path.startswith("state."))
    call = calls[name := first.split(".")[1]]
    worst = mismatch_in(first, early.outputs[first], early.case.expected[first]).index
    index = worst if len(worst) == call.x.ndim else (0,) * call.x.ndim
    keys = target.state_keys(failed.case.request["rule"])
    shown: dict[str, tuple[str, Any]] = {
        f"state.{name}.{own}": (f'state["{k}"]', call.state.get(k)) for own, k in keys.items()
    }
    shown[f"parameters.{name}"] = ("x", call.x)
    values = []
    for path, (label, before) in shown.items():
        if path in early.outputs:
            got = early.outputs[path]
            own = worst if path == first else _nearest(index, got.shape)
            label += str(list(own)) * bool(own)
            old = np.reshape(before, got.shape)[own] if np.size(before) == got.size else np.nan
            expected = early.case.expected[path]["value"][own]
            is_wrong = path in early.wrong and bool(early.wrong[path][own])
            values.append(Value(label, float(old or 0), float(got[own]), float(expected), is_wrong))
    return Parting(step, call, _nearest(index, call.x.shape), values)


def _nearest(index: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The index for an array of another shape, such as one with a single entry for each row."""
    if len(index) != len(shape):
        return (0,) * len(shape)
    return tuple(min(i, length - 1) for i, length in zip(index, shape, strict=True))
