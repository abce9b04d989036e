"""Clipping by a norm, for a step and as the `clip_grad_norm` that `mlx.optimizers` has."""

from typing import Any

import mlx.core as mx

from mlx_backend.engine.rows import LONGEST_TABLE, summed
from mlx_backend.kernels import device
from mlx_backend.kernels.norms import clip_factor, joint_norm
from mlx_backend.kernels.workarounds import clean_up_when_thread_ends, fusion_barrier
from refopt import RowGradient
from refopt.rows import check_rows
from refopt.trees import Tree, flatten, naming, with_leaves


@mx.compile
def _scaled(g: mx.array, factor: mx.array) -> mx.array:
    return (g * factor).astype(g.dtype if mx.issubdtype(g.dtype, mx.inexact) else mx.float32)


def _real_parts(g: mx.array) -> list[mx.array]:
    if g.dtype == mx.complex64:
        return [mx.real(g), mx.imag(g)]
    return [g if mx.issubdtype(g.dtype, mx.floating) else g.astype(mx.float32)]


def _measured(path: str, g: Any) -> list[mx.array]:
    """Real arrays whose joint norm is that of the dense gradient."""
    if not isinstance(g, RowGradient):
        return _real_parts(g)
    indices, values = g.indices, g.values
    with naming(path):
        if not isinstance(indices, mx.array) or not isinstance(values, mx.array):
            raise TypeError("a RowGradient's indices and values must be of type mx.array")
        check_rows(None, indices.shape, values.shape, mx.issubdtype(indices.dtype, mx.integer))
    parts = _real_parts(values) if values.size else []
    return [summed(indices, part, LONGEST_TABLE).counted for part in parts]


def _clipped(g: Any, factor: mx.array) -> Any:
    if isinstance(g, RowGradient):
        return RowGradient(g.indices, _scaled(g.values, factor))
    return _scaled(g, factor)


def clip_grad_norm(grads: Tree, max_norm: float) -> tuple[Tree, mx.array]:
    """The gradients, scaled so that their joint norm is at most `max_norm`, and that norm before.

    Integers come back as float32, and a complex number counts as a pair of reals. A RowGradient
    counts as the dense gradient that it stands for, and comes back with its own indices.
    An optimizer's `max_grad_norm` does the same without a copy, and skips non-finite steps.
    """
    if max_norm < 0:
        raise ValueError(f"max_norm must not be negative, got {max_norm}")
    clean_up_when_thread_ends()
    leaves = flatten(grads)
    arrays = [part for path, g in leaves.items() for part in _measured(path, g)]
    norm = joint_norm(arrays, device.current().launcher_for(arrays))
    factor = clip_factor(mx.array(max_norm, norm.dtype), norm)
    factor = fusion_barrier(mx.where(mx.isnan(norm), 1, factor))  # one NaN spoils no other value
    return with_leaves(grads, {path: _clipped(g, factor) for path, g in leaves.items()}), norm
