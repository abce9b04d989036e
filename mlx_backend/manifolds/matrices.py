"""Matrix functions over the last two axes, for Stiefel and SPD."""

import mlx.core as mx
import numpy as np

from mlx_backend.manifolds.vectors import root


def transposed(a: mx.array) -> mx.array:
    """Aᵀ"""
    return a.swapaxes(-1, -2)


def sym(a: mx.array) -> mx.array:
    """(A + Aᵀ) / 2"""
    return (a + transposed(a)) / 2


def frobenius(a: mx.array) -> mx.array:
    """The Frobenius norm. Both axes are kept."""
    return root(mx.square(a).sum((-2, -1), keepdims=True))


def identity_like(a: mx.array) -> mx.array:
    """The identity with as many columns as A."""
    return mx.array(np.eye(a.shape[-1]), a.dtype)  # a constant; `mx.eye` is five kernels


def expm(a: mx.array) -> mx.array:
    """exp(A), for norms up to about 250: a Taylor series of A / 2⁸, squared eight times.

    It squares exp − I, since the I would swallow most digits of the rest.
    """
    small = a / 256
    rest = mx.zeros_like(a)
    for order in range(10, 0, -1):
        rest = mx.addmm(small, small, rest, alpha=1 / order, beta=1 / order)
    for _ in range(8):
        rest = mx.addmm(rest, rest, rest, beta=2)
    return rest + identity_like(a)
