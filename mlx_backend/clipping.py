"""Gradient norms that neither overflow nor are summed in 16 bits, and clipping by them."""

import mlx.core as mx
from mlx.utils import tree_map

import refopt
from mlx_backend.scalars import scalar
from mlx_backend.storage import widened
from refopt.trees import Tree, flatten

TINY = 2.0**-126
HUGE = 2.0**126  # the largest number whose reciprocal is not subnormal


def norm(a: mx.array, axes: tuple[int, ...] | None = None) -> mx.array:
    """The Euclidean norm over `axes`, which are kept. It is not finite if an element is not."""
    largest = mx.maximum(a.max(axes, keepdims=True), -a.min(axes, keepdims=True))
    unit = mx.clip(widened(largest), scalar(TINY), scalar(HUGE))
    if axes is None:
        unit = scalar(unit)
    per_unit = scalar(1 / unit) if axes is None else 1 / unit
    return unit * mx.sqrt(mx.square(a * per_unit).sum(axes, keepdims=axes is not None))


def total_norm(norms: list[mx.array]) -> mx.array:
    """The norm of all the tensors with these norms."""
    if len(norms) < 2:
        return norms[0].astype(mx.float32) if norms else mx.array(0.0)
    return norm(mx.stack([n.astype(mx.float32) for n in norms]))


def factor(clipping: refopt.Clipping, size: mx.array) -> mx.array:
    """What a gradient of this norm is multiplied by."""
    limit = scalar(clipping.limits[0])
    return limit / mx.maximum(size + scalar(clipping.clip_eps), limit)


def clip_grad_norm(grads: Tree, max_norm: float) -> tuple[Tree, mx.array]:
    """The gradients, scaled so that their joint norm is at most `max_norm`, and that norm before.

    An optimizer's `max_grad_norm` does the same without a copy, and skips non-finite steps.
    """
    if max_norm < 0:
        raise ValueError(f"max_norm must not be negative, got {max_norm}")
    size = total_norm([norm(g) for g in flatten(grads).values() if g.size])
    scale = mx.where(size > max_norm, max_norm / size, 1.0)
    return tree_map(lambda g: (g * scale).astype(g.dtype), grads), size
