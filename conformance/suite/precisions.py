"""Runs the noisy reference with the further roundings that a declared precision has."""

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
    """The declared precisions that act in one case.

    Attributes:
        quantized: The parameters that are large enough for their state to be quantized.
    """

    names: tuple[str, ...] = ()
    quantized: frozenset[str] = frozenset()

    @classmethod
    def of(cls, case: Case, declaration: Declaration) -> Self:
        """Without what the case cannot show, so that it keeps its usual tolerances there."""
        idle: set[str] = set()
        if np.dtype(case.dtype).itemsize > 2:
            idle |= {"stochastic-rounding", "16-bit-state"}
        sizes = {name: x.size for name, x in case.request.get("parameters", {}).items()}
        large = frozenset(k for k, size in sizes.items() if size >= declaration.quantized_from)
        if not large:
            idle |= set(QUANTIZED_STATES)
        names = tuple(name for name in declaration.precision if name not in idle)
        return cls(names, large if set(names) & set(QUANTIZED_STATES) else frozenset())

    @property
    def last_rounding(self) -> float:
        """How far, in spacings of its dtype, the last rounding may move a 16-bit result."""
        return 1.0 if "stochastic-rounding" in self.names else 0.5

    def run(self, request: Request, dtype: str) -> Reply:
        """The reply to a request of noisy arrays, which stand for arrays of this dtype."""
        if request["kind"] == "call" or not self.names:
            return ReferenceTarget().run(request)
        with ExitStack() as stack:
            if "bfloat16-iterations" in self.names:
                stack.enter_context(_iterating_in_bfloat16())
            if "16-bit-state" in self.names:
                stack.enter_context(noise.rounding_results_to(dtype_named(dtype)))
            return _StoringRun(request, self, dtype_named(dtype)).finish()


FULL = Precision()


class _StoringRun(ReferenceRun):
    """Rounds what a target keeps from one step to the next. A step itself uses the new values."""

    def __init__(self, request: Request, precision: Precision, dtype: np.dtype) -> None:
        super().__init__(request)
        self.precision, self.dtype, self.has_stepped = precision, dtype, False
        self.store_state()

    def step(self, learning_rate: float, step: dict[str, Any]) -> dict[str, Array]:
        if self.has_stepped:  # the last rounding is added to the tolerance, as its worst case
            self.store_parameters()
        gradients, self.has_stepped = super().step(learning_rate, step), True
        self.store_state()
        return gradients

    def store_parameters(self) -> None:
        if {"stochastic-rounding", "16-bit-state"} & set(self.precision.names):
            gaps = 2 * self.precision.last_rounding
            self.parameters = {
                name: noise.rounded(x, lambda size: gaps * noise.spacing(size, self.dtype))
                for name, x in self.parameters.items()
            }

    def store_state(self) -> None:
        states = {}
        for path, state in self.state.parameters.items():
            orders = state.moment_orders()
            moments: dict[str, Any] = {
                name: self.stored(path, moment, signed=orders[name] == 1)
                for name, moment in state.moments().items()
            }
            states[path] = replace(state, **moments)
        self.state = replace(self.state, parameters=states)

    def stored(self, path: str, moment: Array, signed: bool) -> Array:
        names = self.precision.names
        if path in self.precision.quantized and "8-bit-state" in names:
            return noise.rounded(moment, lambda size: code_spacing(size, signed))
        if path in self.precision.quantized:
            return noise.rounded_to(moment, BFLOAT16)
        return noise.rounded_to(moment, self.dtype) if "16-bit-state" in names else moment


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
