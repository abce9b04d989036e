"""Matrix functions over the last two axes, for the manifolds of matrices."""

import mlx.core as mx
import numpy as np

from mlx_backend.kernels import device
from mlx_backend.kernels.norms import root
from mlx_backend.kernels.sums import total
from mlx_backend.kernels.workarounds import kernel_input


def transposed(a: mx.array) -> mx.array:
    """Aᵀ"""
    return a.swapaxes(-1, -2)


def sym(a: mx.array) -> mx.array:
    """(A + Aᵀ) / 2"""
    return (a + transposed(a)) / 2


def frobenius(a: mx.array) -> mx.array:
    """The Frobenius norm. Both axes are kept."""
    return root(total(mx.square(a), (-2, -1)))


def largest(a: mx.array) -> mx.array:
    """The largest magnitude in each matrix, without a gradient. Both axes are kept."""
    return mx.abs(mx.stop_gradient(a)).max((-2, -1), keepdims=True)


def is_finite(a: mx.array) -> mx.array:
    """For each matrix, whether all its elements are finite. Both axes are kept."""
    return mx.isfinite(mx.stop_gradient(a)).all((-2, -1), keepdims=True)


def identity_like(a: mx.array) -> mx.array:
    """The identity with as many columns as A."""
    return mx.array(np.eye(a.shape[-1]), a.dtype)  # a constant; `mx.eye` is five kernels


def product(a: mx.array, b: mx.array) -> mx.array:
    """A @ B to float32's accuracy, even on a GPU that multiplies only 11 bits of each number."""
    if device.current().is_cpu or a.dtype != mx.float32 or b.dtype != mx.float32:
        return a @ b
    a_high, b_high = _leading_bits(a), _leading_bits(b)
    return a_high @ b_high + (a_high @ (b - b_high) + (a - a_high) @ b)


def _leading_bits(a: mx.array) -> mx.array:
    """The nearest number with 11 significant bits."""
    return ((mx.stop_gradient(a).view(mx.uint32) + 0x1000) >> 13 << 13).view(mx.float32)


def expm(a: mx.array) -> mx.array:
    """exp(A), for norms up to 500,000: a Taylor series of A / 2²⁰, squared 20 times.

    It squares exp − I, since the I would swallow most digits of the rest.
    """
    small = a * kernel_input(2.0**-20)
    rest = mx.zeros_like(a)
    for order in range(8, 0, -1):
        rest = (small + product(small, rest)) * kernel_input(1 / order)
    for _ in range(20):
        rest = 2 * rest + product(rest, rest)
    return rest + identity_like(a)
