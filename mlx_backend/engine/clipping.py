"""Clipping by a norm, for a step and as the `clip_grad_norm` that `mlx.optimizers` has."""

import mlx.core as mx

from mlx_backend.kernels import device
from mlx_backend.kernels.norms import joint_norm
from mlx_backend.kernels.workarounds import clean_up_when_thread_ends, fusion_barrier
from refopt.trees import Tree, flatten, with_leaves


def clip_factor(limit: mx.array, norm: mx.array) -> mx.array:
    """What gradients of this norm are multiplied by. A schedule may take the limit to 0."""
    within = norm <= limit
    return mx.where(within, 1, limit / mx.where(within, 1, norm))


@mx.compile
def _scaled(g: mx.array, factor: mx.array) -> mx.array:
    return (g * factor).astype(g.dtype if mx.issubdtype(g.dtype, mx.inexact) else mx.float32)


def _real_parts(g: mx.array) -> list[mx.array]:
    if g.dtype == mx.complex64:
        return [mx.real(g), mx.imag(g)]
    return [g if mx.issubdtype(g.dtype, mx.floating) else g.astype(mx.float32)]


def clip_grad_norm(grads: Tree, max_norm: float) -> tuple[Tree, mx.array]:
    """The gradients, scaled so that their joint norm is at most `max_norm`, and that norm before.

    Integers come back as float32, and a complex number counts as a pair of reals.
    An optimizer's `max_grad_norm` does the same without a copy, and skips non-finite steps.
    """
    if max_norm < 0:
        raise ValueError(f"max_norm must not be negative, got {max_norm}")
    clean_up_when_thread_ends()
    leaves = flatten(grads)
    arrays = [part for g in leaves.values() for part in _real_parts(g)]
    norm = joint_norm(arrays, device.current().launcher_for(arrays))
    factor = clip_factor(mx.array(max_norm, norm.dtype), norm)
    factor = fusion_barrier(mx.where(mx.isnan(norm), 1, factor))  # one NaN spoils no other value
    return with_leaves(grads, {path: _scaled(g, factor) for path, g in leaves.items()}), norm
