"""Sums that keep their accuracy over long axes.

A CPU adds one element after another, and after millions of them float32 no longer sees the next.
So a long axis is summed in blocks, and then the sums of the blocks are.
"""

import math
from collections.abc import Callable

import mlx.core as mx

LONGEST = 1 << 14  # of one running sum; a generated kernel's rows are all shorter
BLOCK = 1 << 11


def total(a: mx.array, axes: tuple[int, ...] = (-1,), longest: int = LONGEST) -> mx.array:
    """The sum over these axes, which count from the end and are kept."""
    if math.prod(a.shape[axis] for axis in axes) <= longest:
        return a.sum(axes, keepdims=True)
    *others, axis = axes
    if others:
        return total(total(a, (axis,), longest), tuple(others), longest)
    parts = _blocks(a, axis, min(BLOCK, longest))
    return total(mx.concatenate([part.sum(axis) for part in parts], axis), axes, longest)


def column_products(
    a: mx.array, b: mx.array, multiply: Callable[[mx.array, mx.array], mx.array] = mx.matmul
) -> mx.array:
    """AᵀB, each element of which is a sum over the rows."""
    if a.shape[-2] <= LONGEST:
        return multiply(a.swapaxes(-1, -2), b)
    # With blocks this long, their products together take no more memory than A or B.
    block = min(max(BLOCK, min(a.shape[-1], b.shape[-1])), LONGEST)
    pairs = zip(_blocks(a, -2, block), _blocks(b, -2, block), strict=True)
    parts = [column_products(*pair, multiply) for pair in pairs]
    return total(mx.concatenate(parts, -3), (-3,)).squeeze(-3)


def _blocks(a: mx.array, axis: int, block: int) -> list[mx.array]:
    """The whole blocks and what is left. In each, the axis becomes two: blocks and elements."""
    length, after = a.shape[axis], (slice(None),) * (-1 - axis)
    whole = length // block * block
    blocks = mx.unflatten(a[..., :whole, *after], axis, (-1, block))
    return [blocks] if whole == length else [blocks, a[..., None, whole:, *after]]
