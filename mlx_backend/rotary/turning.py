"""An encoding as plain settings, and its frequencies for a length that may be a traced array."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.rotary.angles import speeds_of
from refopt.arrays import Array
from refopt.rotary_scaling import DynamicNtk, LengthScaling, LongRope


class Turning(NamedTuple):
    """What a rotation needs of an encoding, in a form that can be the key of a cache."""

    theta: tuple[float, ...]
    pairing: str
    exact: bool
    attention_factor: float
    side: str
    axes: tuple[int, ...] | None
    length_scaling: LengthScaling | None

    @classmethod
    def of(cls, spec: refopt.RotaryEncoding) -> Self:
        """The settings of an encoding of the reference."""
        scaling = spec.length_scaling
        if scaling and type(scaling) not in (LongRope, DynamicNtk):
            raise TypeError(f"the backend has no arithmetic for {type(scaling).__name__}")
        exact, factor = spec.angles == "exact", spec.attention_factor
        return cls(tuple(spec.theta), spec.pairing, exact, factor, spec.side, spec.axes, scaling)


def at_length(
    turning: Turning, length: mx.array, arrange: Callable[[Array], Array] = np.asarray
) -> tuple[mx.array, mx.array]:
    """The speeds and the attention factor for a sequence of this length.

    `arrange` puts a value for each pair into the order, and gives it the sign, that is wanted.
    """
    scaling, theta, exact = turning.length_scaling, np.array(turning.theta), turning.exact
    assert scaling is not None
    beyond, factor = length > mx.array(scaling.context, mx.int64), turning.attention_factor
    if isinstance(scaling, LongRope):
        long = speeds_of(arrange(theta * scaling.short_factor / scaling.long_factor), exact)
    else:
        assert isinstance(scaling, DynamicNtk)
        exponents = abs(arrange(np.linspace(0, 1, len(theta))))
        long = _stretched(arrange(theta), exponents, scaling, length, exact)
    return (
        mx.where(beyond, long, speeds_of(arrange(theta), exact)),
        mx.where(beyond, scaling.long_attention_factor or factor, factor),
    )


def _stretched(
    theta: Array, exponents: Array, scaling: DynamicNtk, length: mx.array, exact: bool
) -> mx.array:
    """The speeds of theta / stretch^exponents.

    A far position multiplies any error in a frequency, so these few numbers need float64. MLX has
    that only on its CPU stream.
    """

    def wide(values: Array | float) -> mx.array:  # never a scalar, which mx.compile would round
        return mx.array(np.full(theta.shape, values, np.float64), mx.float64)

    with mx.stream(mx.cpu):
        excess = mx.maximum(length - mx.array(scaling.context, mx.int64), 0).astype(mx.float64)
        slowing = (1 + excess * wide(scaling.factor / scaling.context)) ** wide(exponents)
        if not exact:
            return (wide(theta) / slowing).astype(mx.float32)
        turns = wide(abs(theta) / (2 * math.pi)) / slowing
        speeds = ((turns - mx.floor(turns)) * wide(2.0**64)).astype(mx.uint64)
        return mx.where(wide(theta) < 0, 0 - speeds, speeds)
