"""Gradient norms that neither overflow nor are summed in 16 bits, and clipping by them."""

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.kernels.scalars import literal, scalar, sharing_literals
from mlx_backend.state.fields import widened
from refopt.trees import Tree, flatten, with_leaves

FOLD = 8
REMAINDER = 1 << 15  # folding a tensor further costs more kernels than it saves bytes


def _folded(parts: list[mx.array]) -> mx.array:
    """The norm of these eight arrays, element by element.

    This is one kernel that reads its input once. Squares are summed at three scales, of which
    one is always in range.
    """
    parts = [widened(part) for part in parts]
    up, down, one = (literal(value, parts[0].dtype) for value in (1e27, 1e-27, 1))

    def squares(scale: mx.array | None) -> mx.array:
        terms = [mx.square(part if scale is None else part * scale) for part in parts]
        while len(terms) > 1:
            terms = [first + second for first, second in zip(terms[::2], terms[1::2], strict=True)]
        return terms[0]

    plain = squares(None)
    large, small = plain > literal(1e36, plain.dtype), plain < literal(1e-30, plain.dtype)
    total = mx.where(large, squares(down), mx.where(small, squares(up), plain))
    return mx.sqrt(total) * mx.where(large, up, mx.where(small, down, one))


def shortened(a: mx.array) -> list[mx.array]:
    """A few short pieces of the last axis that together have its norm."""
    tails = []
    while a.shape[-1] > REMAINDER:
        width, extra = divmod(a.shape[-1], FOLD)
        tails += [a[..., -extra:]] if extra else []
        a = _folded([a[..., i * width : (i + 1) * width] for i in range(FOLD)])
    return [a, *tails]


def joint_norm(pieces: list[mx.array]) -> mx.array:
    """The norm over the last axes of all pieces. It is not finite if an element is not."""
    a = mx.concatenate(shortened(mx.concatenate([*map(widened, pieces)] or [mx.zeros(1)], -1)), -1)
    length = FOLD
    while length < a.shape[-1]:
        length *= FOLD
    # A constant of its own also keeps the splits below from equalling others: see `fusion.slices`.
    zeros = mx.array(np.zeros(length - a.shape[-1]), a.dtype)
    a = mx.concatenate([a, mx.broadcast_to(zeros, (*a.shape[:-1], len(zeros)))], -1)
    while a.shape[-1] > 1:
        a = _folded(list(mx.split(a, FOLD, axis=-1)))
    return a.reshape(a.shape[:-1])


def norm(a: mx.array, axes: int) -> mx.array:
    """The norm over this many last axes, which are kept."""
    batch = a.shape[: a.ndim - axes]
    return joint_norm([a.reshape(*batch, -1)]).reshape(batch + (1,) * axes)


def factor(clipping: refopt.Clipping, size: mx.array) -> mx.array:
    """What a gradient of this norm is multiplied by."""
    limit = scalar(clipping.limits[0])
    return limit / mx.maximum(size + scalar(clipping.clip_eps), limit)


@mx.compile
def _clipped(arrays: list[mx.array], limit: mx.array) -> tuple[list[mx.array], mx.array]:
    with sharing_literals({}):
        size = joint_norm([piece for a in arrays for piece in shortened(a.flatten())])
    scale = scalar(mx.where(size > limit, limit / size, 1.0))
    return [(g * scale).astype(g.dtype) for g in arrays], size


def clip_grad_norm(grads: Tree, max_norm: float) -> tuple[Tree, mx.array]:
    """The gradients, scaled so that their joint norm is at most `max_norm`, and that norm before.

    An optimizer's `max_grad_norm` does the same without a copy, and skips non-finite steps.
    """
    if max_norm < 0:
        raise ValueError(f"max_norm must not be negative, got {max_norm}")
    leaves = flatten(grads)
    dtype = mx.float64 if any(g.dtype == mx.float64 for g in leaves.values()) else mx.float32
    clipped, size = _clipped(list(leaves.values()), mx.array(max_norm, dtype))
    return with_leaves(grads, dict(zip(leaves, clipped, strict=True))), size
