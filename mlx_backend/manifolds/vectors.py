"""Functions of the last axis whose gradients stay finite at zero."""

import mlx.core as mx

from mlx_backend.kernels.workarounds import apart, slices


def dot(a: mx.array, b: mx.array) -> mx.array:
    """⟨a, b⟩ over the last axis, which is kept."""
    return (a * b).sum(-1, keepdims=True)


def fused_dot(a: mx.array, b: mx.array) -> mx.array:
    """`dot` for a compiled step: the kernel that multiplies also adds, and so writes a quarter."""
    if a.shape[-1] < 32 or a.shape[-1] % 4:
        return dot(a, b)
    p, q, r, s = map(mx.multiply, slices(a, 4, -1), slices(b, 4, -1))
    return ((p + q) + (r + s)).sum(-1, keepdims=True)


def per_point(coefficient: mx.array) -> mx.array:
    """A number for each point, computed once and not again for each coordinate that it scales."""
    return apart(coefficient)


def root(square: mx.array) -> mx.array:
    """The square root, with gradient 0 at 0."""
    return mx.where(square == 0, 0, mx.sqrt(mx.where(square == 0, 1, square)))


def norm(a: mx.array) -> mx.array:
    """‖a‖ over the last axis, which is kept."""
    return root(dot(a, a))


def ratio(a: mx.array, b: mx.array, at_zero: mx.array | float) -> mx.array:
    """a / b, and the limit `at_zero` where b is 0."""
    return mx.where(b == 0, at_zero, a / mx.where(b == 0, 1, b))
