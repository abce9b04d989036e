"""Norms that neither overflow nor are summed in 16 bits. One is not finite if an element is not.

A long array is cut into rows. The norms of those are a shorter array with the same norm.
"""

import functools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_backend.kernels.batches import in_batches, random_members
from mlx_backend.kernels.dtypes import widened
from mlx_backend.kernels.generator.kernel import Inputs, Kernel, Operand, Role
from mlx_backend.kernels.launchers.launcher import Launcher
from mlx_backend.kernels.self_check import checked_launch
from mlx_backend.kernels.workarounds import fusion_barrier
from refopt.arrays import Shape

WIDTH = 1024


def root(square: mx.array) -> mx.array:
    """The square root, with gradient 0 at 0."""
    is_zero = square == 0
    return mx.where(is_zero, 0, mx.sqrt(mx.where(is_zero, 1, square)))


def clip_factor(limit: mx.array, norm: mx.array) -> mx.array:
    """What gradients of this norm are multiplied by. A schedule may take the limit to 0."""
    within = norm <= limit
    return mx.where(within, 1, limit / mx.where(within, 1, norm))


def row_norms(a: mx.array) -> mx.array:
    """The norm over the last axis, which is kept. Scaling first keeps the squares in range."""
    a = widened(a)
    integers, limit = (mx.int64, 1e300) if a.dtype == mx.float64 else (mx.int32, 1e30)
    # The bits of a positive float grow with its value.
    bits = mx.abs(mx.stop_gradient(a)).view(integers).max(-1, keepdims=True)
    scale = mx.clip(bits.view(a.dtype), *(mx.array(end, a.dtype) for end in (1 / limit, limit)))
    return root(mx.square(a * fusion_barrier(1 / scale)).sum(-1, keepdims=True)) * scale


def norm(a: mx.array, axes: int) -> mx.array:
    """The norm over this many last axes, which are kept. It runs as a graph."""
    batch = a.shape[: a.ndim - axes]
    a = a.reshape(*batch, -1)
    while a.shape[-1] > WIDTH:
        a = _norms_of_rows(a)
    return row_norms(a).reshape(batch + (1,) * axes)


def joint_norm(arrays: Sequence[mx.array], launcher: Launcher | None) -> mx.array:
    """The norm of all elements together."""
    arrays = [array for array in arrays if array.size]
    while launcher and arrays and (shorter := in_batches(launcher, _separate_kernel, arrays)):
        if len(arrays := shorter) == 1 == shorter[0].size:
            return shorter[0].reshape(())
    return norm(mx.concatenate([*map(shortened, arrays)] or [mx.zeros(1)]), 1).reshape(())


def shortened(a: mx.array) -> mx.array:
    """A vector with the same norm, which is short if the array is long. It runs as a graph."""
    return _norms_of_rows(a.flatten()) if a.size > WIDTH else widened(a).flatten()


def norm_of_each(arrays: list[mx.array], launcher: Launcher | None) -> mx.array:
    """The norms of arrays that can be the members of one launch."""
    kernel, shapes = _separate_kernel(arrays[0].dtype), [array.shape for array in arrays]
    members: Any = arrays
    while launcher and (launch := checked_launch(launcher, kernel, shapes)):
        (members,) = launch({"a": members}).values()
        kernel, shapes = _PACKED_KERNEL, [(-(-size // WIDTH),) for size in launch.sizes]
        if launch.rows == len(arrays):
            return members
    return mx.stack([joint_norm([array], None) for array in arrays])


def _norms_of_rows(a: mx.array) -> mx.array:
    whole = a.shape[-1] // WIDTH * WIDTH
    norms = row_norms(a[..., :whole].reshape(*a.shape[:-1], -1, WIDTH)).squeeze(-1)
    return norms if whole == a.shape[-1] else mx.concatenate([norms, row_norms(a[..., whole:])], -1)


def _kernel(operand: Operand) -> Kernel:
    def example(rng: np.random.Generator, shapes: list[Shape]) -> Inputs:
        members = random_members(operand.dtype, rng, shapes)
        return members if operand.role is Role.SEPARATE else {"a": mx.concatenate(members["a"])}

    return Kernel(
        "norm", lambda inputs, _: {"norms": row_norms(inputs["a"])}, {"a": operand}, WIDTH, example
    )


@functools.cache
def _separate_kernel(dtype: mx.Dtype) -> Kernel:
    return _kernel(Operand(Role.SEPARATE, dtype))


_PACKED_KERNEL = _kernel(Operand(Role.PACKED, mx.float32))
