"""Functions of the last axis whose gradients stay finite at zero."""

import mlx.core as mx

from mlx_backend.kernels.norms import root
from mlx_backend.kernels.sums import total
from mlx_backend.kernels.workarounds import fusion_barrier, kernel_input
from refopt.manifolds.manifold import LARGEST_GRADIENT


def dot(a: mx.array, b: mx.array) -> mx.array:
    """⟨a, b⟩ over the last axis, which is kept."""
    return total(a * b)


def per_point(coefficient: mx.array) -> mx.array:
    """A number for each point, computed once and not again for each coordinate that it scales."""
    return fusion_barrier(coefficient)


def norm(a: mx.array) -> mx.array:
    """‖a‖ over the last axis, which is kept."""
    return root(dot(a, a))


def ratio(a: mx.array, b: mx.array, at_zero: mx.array | float) -> mx.array:
    """a / b, and the limit `at_zero` where b is 0."""
    return mx.where(b == 0, at_zero, a / mx.where(b == 0, 1, b))


def bounded(a: mx.array, axes: int = 1) -> mx.array:
    """Each point scaled down, if need be, so that squares of its coordinates do not overflow."""
    size = total(mx.abs(a) * kernel_input(1 / LARGEST_GRADIENT), tuple(range(-axes, 0)))
    return a * per_point(1 / mx.maximum(size, 1))
