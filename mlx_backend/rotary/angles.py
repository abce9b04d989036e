"""The cosine and sine of a position times a frequency.

For exact angles, a frequency is held as a speed: a 64-bit fraction of a turn. Its product with a
position wraps around just where whole turns drop out. The top two bits then count quarter turns,
and what is left is so small an angle that a short series gives its cosine and sine. No result
depends on the device's own `cos` and `sin`.
"""

import math

import mlx.core as mx
import numpy as np

from refopt.arrays import Array

RADIAN = 0x28BE60DB9391054A  # 2⁶⁴ / 2π
SERIES_TERMS = 6  # within an eighth of a turn, the next one is below 1e-9


def speeds_of(theta: Array, exact: bool) -> mx.array:
    """The frequencies in the form that `cos_and_sin` takes. They may be negative."""
    if not exact:
        return mx.array(theta.astype(np.float32))
    fractions = [int(math.fmod(turns, 1) * 2**64) % 2**64 for turns in theta / (2 * math.pi)]
    return mx.array(np.array(fractions, np.uint64))


def cos_and_sin(positions: mx.array, speeds: mx.array) -> tuple[mx.array, mx.array]:
    """Of each position's angle at each speed. The two arrays must broadcast."""
    if speeds.dtype == mx.float32:
        phase = _phase_of(positions.astype(mx.float32) * speeds)
    else:
        phase = positions.astype(mx.uint64) * speeds
    quarters = ((phase >> 61).astype(mx.uint32) + 1) >> 1
    # Read as a signed number, these bits are the angle from the nearest quarter turn.
    rest = (phase >> 30).astype(mx.uint32).astype(mx.int32)
    angle = rest.astype(mx.float32) * (2 * math.pi / 2**34)
    square = angle * angle
    cos, sin = 1 + _series(square, 2), angle + angle * _series(square, 3)
    odd, backward = (quarters & 1) == 1, (quarters & 2) == 2
    cos, sin = mx.where(odd, -sin, cos), mx.where(odd, cos, sin)
    return mx.where(backward, -cos, cos), mx.where(backward, -sin, sin)


def turned(x: mx.array, partner: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
    """A channel after its pair has turned. For the first of a pair, the sine is negated."""
    return (x * cos + partner * sin).astype(x.dtype)


def _phase_of(angle: mx.array) -> mx.array:
    """A float32 angle as a 64-bit fraction of a turn, from its whole radians and the rest."""
    size, radian = mx.abs(angle), mx.array(RADIAN, mx.uint64)
    whole = size.astype(mx.uint64)
    rest = ((size - whole.astype(mx.float32)) * 2.0**32).astype(mx.uint64)
    phase = whole * radian + rest * round(RADIAN / 2**32)
    return mx.where(angle < 0, 0 - phase, phase)


def _series(square: mx.array, first: int) -> mx.array:
    """−s / first! + s² / (first + 2)! − …, by Horner's rule."""
    total: mx.array | float = 0.0
    for term in reversed(range(SERIES_TERMS - 1)):
        total = (total - (-1) ** term / math.factorial(first + 2 * term)) * square
    return total  # type: ignore[return-value]
