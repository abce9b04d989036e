"""Floors that keep divisors away from 0, even with eps = 0.

A zero gradient then gives a zero step, and one whose square underflows gives a short step. The
derivatives of the step stay finite too.
"""

import math

import mlx.core as mx

# Twice the smallest normal float32: a GPU would flush that one to 0 once it is rounded down.
LEAST_SQUARE = 2.0**-125
LEAST_DIVISOR = math.sqrt(LEAST_SQUARE)


def floored_square(square: mx.array) -> mx.array:
    """The square, but at least about the smallest normal number. `mx.maximum` is slower."""
    least = mx.array(_least_square(square.dtype), square.dtype)
    return mx.where(square < least, least, square)


def floored_root(square: mx.array) -> mx.array:
    """The root of a square, to divide by."""
    return mx.sqrt(floored_square(square))


def floored(divisor: mx.array) -> mx.array:
    """A divisor that is no root, with the floor that a root has."""
    return mx.maximum(divisor, mx.array(math.sqrt(_least_square(divisor.dtype)), divisor.dtype))


def _least_square(dtype: mx.Dtype) -> float:
    return 2.0**-1021 if dtype == mx.float64 else LEAST_SQUARE
