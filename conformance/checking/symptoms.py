"""Says what became of the wrong elements: left alone, stepped twice, lost, or just off."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.checking.agreement import outputs_for
from conformance.checking.tensors import Tensor
from conformance.protocol.case import Request
from conformance.protocol.requests import rule_of
from refopt.arrays import Array

MOST = 0.9  # the share of the wrong elements of which a symptom must be true
FEWEST = 3  # elements that must agree on a factor
EXAMINED = 24  # tensors


def symptom(tensors: Sequence[Tensor]) -> str:
    """Words that complete "The elements are …", for tensors whose own values are wrong."""
    tensors = tensors[:: -(-len(tensors) // EXAMINED)]
    got, expected, start, twice = np.concatenate([_values(tensor) for tensor in tensors], axis=1)
    with np.errstate(all="ignore"):
        factors = (got - start) / (expected - start)
        error = np.median(abs(got - expected) / abs(expected - np.nan_to_num(start)))
        factor = np.median(factors)
        signs = {
            "left untouched": got == start,
            "NaN or infinite": ~np.isfinite(got),
            "set to zero": got == 0,
            "stepped twice": abs(got - twice) <= 0.02 * abs(twice - expected),
            "moved the wrong way": abs(factors + 1) < 0.02,
            f"moved {factor:.4g} times as far as they should": (
                (abs(factors - factor) < 0.02 * abs(factor - 1)) & (len(got) >= FEWEST)
            ),
        }
    for words, is_true in signs.items():
        if is_true.mean() >= MOST:
            return words
    measure = "values" if np.isnan(start).all() else "update"
    return "wrong" + f", typically by {error:.2g} times their {measure}" * bool(np.isfinite(error))


def _values(tensor: Tensor) -> Array:
    """For some wrong elements: what came, what was expected, the start, and two steps for one."""
    result, request = tensor.result, tensor.result.case.request
    flat = np.flatnonzero(result.wrong[tensor.path])
    flat = flat[:: -(-len(flat) // 64)]
    got, expected = result.outputs[tensor.path], result.case.expected[tensor.path]["value"]
    start = twice = np.full(len(flat), np.nan)
    if request["kind"] == "steps":
        start = request["parameters"][tensor.name].ravel()[flat]
        twice = _stepped_twice(request, tensor, flat, got.ravel()[flat].astype(float))
    return np.array(
        [a.astype(float) for a in (got.ravel()[flat], expected.ravel()[flat], start, twice)]
    )


def _stepped_twice(request: Request, tensor: Tensor, flat: Array, got: Array) -> Array:
    """These elements if each step were applied to them twice, with its one step number or not."""
    given = [step["gradients"].get(tensor.name) for step in request["steps"]]
    is_plain = not request["clipping"] and all(isinstance(g, np.ndarray) for g in given)
    is_plain &= all(
        step.keys().isdisjoint(("settings", "parameters", "checkpoint"))
        for step in request["steps"]
    )
    if not is_plain or not rule_of(request).elementwise:
        return np.full(len(flat), np.nan)

    def picked(value: Any) -> Any:
        return value.ravel()[flat] if isinstance(value, np.ndarray) else value

    def doubled(advance: int) -> Array:
        x, state = picked(request["parameters"][name]), (request["state"] or {}).get(name)
        state = state and {key: picked(value) for key, value in state.items()}
        for step, g in zip(request["steps"], given, strict=True):
            for counts in (advance, 1):
                single = [step | {"gradients": {name: picked(g)}}]
                keys = {"parameters": {name: x}, "state": state and {name: state}, "steps": single}
                reply = outputs_for(request | keys | {"transposed": None, "layout": {}})
                if not reply:
                    return np.full(len(flat), np.nan)
                x, prefix = reply[tensor.path], f"state.{name}."
                state = {
                    p.removeprefix(prefix): v for p, v in reply.items() if p.startswith(prefix)
                }
                state["step"] += counts - 1
        return x.astype(float)

    name = tensor.name
    with np.errstate(invalid="ignore"):  # both may be infinite
        return min(doubled(0), doubled(1), key=lambda x: np.median(abs(x - got)))
