"""Runs the noisy reference with the further roundings that a declared precision has."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self
from unittest import mock

import numpy as np

from conformance.protocol.case import Case, Reply, Request
from conformance.protocol.declaration import QUANTIZED_STATES, Declaration
from conformance.suite import noise
from conformance.targets.reference import ReferenceRun, ReferenceTarget
from refopt import Muon
from refopt.arrays import Array, dtype_named

BFLOAT16 = dtype_named("bfloat16")


@dataclass(frozen=True)
class Precision:
    """The declared precisions that act in one case, and the least size for quantized state."""

    names: tuple[str, ...] = ()
    quantized_from: int = 0

    @classmethod
    def of(cls, case: Case, declaration: Declaration) -> Self:
        """Without what the case cannot show, so that it keeps its usual tolerances there."""
        idle: set[str] = set()
        if _narrow_dtype(case) is None:
            idle |= {"stochastic-rounding", "16-bit-state"}
        if all(size < declaration.quantized_from for _, size in sizes_in(case)):
            idle |= set(QUANTIZED_STATES)
        names = tuple(name for name in declaration.precision if name not in idle)
        return cls(names, declaration.quantized_from if set(names) & set(QUANTIZED_STATES) else 0)

    def with_that_of(self, request: Request) -> Self:
        """With the rounding that the request's own settings ask for."""
        if not request.get("settings", {}).get("ns_dtype"):
            return self
        return replace(self, names=tuple(dict.fromkeys((*self.names, "bfloat16-iterations"))))

    @property
    def last_rounding(self) -> float:
        """How far, in spacings of its dtype, the last rounding may move a 16-bit result."""
        return 1.0 if "stochastic-rounding" in self.names else 0.5

    def run(self, request: Request, case: Case) -> Reply:
        """The reply to the case's request, which is given in noisy arrays."""
        if request["kind"] == "call" or not self.names:
            return ReferenceTarget().run(request)
        with ExitStack() as stack:
            if "bfloat16-iterations" in self.names:
                stack.enter_context(_iterating_in_bfloat16())
            if "16-bit-state" in self.names:
                stack.enter_context(noise.rounding_results_to(_narrow_dtype(case)))
            return _StoringRun(request, self, case).finish()


FULL = Precision()


def sizes_in(case: Case) -> list[tuple[str, int]]:
    """For each tensor that a target gets, the name of its parameter or pattern, and its size."""
    parameters = case.request.get("parameters", {})
    tensors = case.tensors or [(name, x.shape) for name, x in parameters.items()]
    return [(name, math.prod(shape)) for name, shape in tensors]


def _narrow_dtype(case: Case) -> np.dtype | None:
    parameters = case.request.get("parameters", {}).values()
    return next((x.dtype for x in parameters if x.itemsize == 2), None)


class _StoringRun(ReferenceRun):
    """Rounds what a target keeps from one step to the next. A step itself uses the new values."""

    def __init__(self, request: Request, precision: Precision, case: Case) -> None:
        super().__init__(request)
        self.names, self.gaps, self.has_stepped = (
            precision.names,
            2 * precision.last_rounding,
            False,
        )
        parameters = case.request["parameters"].items()
        self.narrow = {path: x.dtype for path, x in parameters if x.itemsize == 2}
        self.quantized = {path for path, size in sizes_in(case) if size >= precision.quantized_from}
        self.store_state()

    def step(self, learning_rate: float, step: dict[str, Any]) -> dict[str, Array]:
        if self.has_stepped:  # the last rounding is added to the tolerance, as its worst case
            self.store_parameters()
        gradients, self.has_stepped = super().step(learning_rate, step), True
        self.store_state()
        return gradients

    def store_parameters(self) -> None:
        if {"stochastic-rounding", "16-bit-state"} & set(self.names):
            self.parameters = self.parameters | {
                path: noise.rounded_to(self.parameters[path], dtype, self.gaps)
                for path, dtype in self.narrow.items()
            }

    def store_state(self) -> None:
        states = {}
        for path, state in self.state.parameters.items():
            orders = state.moment_orders()
            moments: dict[str, Any] = {
                name: self.stored(path, array, orders.get(name))
                for name, array in state.arrays().items()
            }
            states[path] = replace(state, **moments)
        self.state = replace(self.state, parameters=states)

    def stored(self, path: str, array: Array, order: int | None) -> Array:
        """Only a moment has an `order`. Libraries quantize nothing else, and narrow no scalar."""
        if order and path in self.quantized and "8-bit-state" in self.names:
            return noise.rounded(array, lambda size: code_spacing(size, signed=order == 1))
        if order and path in self.quantized and "bfloat16-state" in self.names:
            return noise.rounded_to(array, BFLOAT16)
        if (order or array.ndim) and path in self.narrow and "16-bit-state" in self.names:
            return noise.rounded_to(array, self.narrow[path])
        return array


def code_spacing(magnitude: Array, signed: bool) -> Array:
    """The most that neighbouring 8-bit codes lie apart, whatever the length of a block.

    A code stands for a share of its block's largest magnitude. The top decade has 64 evenly spaced
    codes, or 128 without a sign, and each of the six below has half as many as the one above
    (Dettmers et al., 2022). A decade's spacing is thus a fifth of the one above, and the curve
    through those steps bounds it for any block whose largest magnitude is at most the tensor's.
    """
    top = max(np.max(magnitude, initial=0), noise.FLOAT32.tiny)
    share = np.clip(10 * magnitude / top, 1e-6, 1)
    return top * 0.9 / (64 if signed else 128) * share ** np.log10(5)


@contextmanager
def _iterating_in_bfloat16() -> Iterator[None]:
    orthogonalize = Muon.orthogonalize

    def narrowed(rule: Muon, d: Array) -> Array:
        with noise.rounding_results_to(BFLOAT16):
            return orthogonalize(rule, noise.rounded_to(d, BFLOAT16))

    with mock.patch.object(Muon, "orthogonalize", narrowed):
        yield
