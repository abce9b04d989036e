"""Matrix functions over the last two axes, for Stiefel and SPD."""

from collections.abc import Callable

import numpy as np

from refopt.arrays import Array


def sym(a: Array) -> Array:
    """The symmetric part (A + Aᵀ) / 2."""
    return (a + a.mT) / 2


def frobenius(a: Array) -> Array:
    """The Frobenius norm. Both axes are kept."""
    return np.sqrt(np.sum(a * a, axis=(-2, -1), keepdims=True))


def on_eigenvalues(function: Callable[[Array], Array], a: Array) -> Array:
    """A function of a symmetric matrix: the same eigenvectors, with mapped eigenvalues."""
    values, vectors = np.linalg.eigh(sym(a))
    return sym(vectors * function(values)[..., None, :] @ vectors.mT)


def expm(a: Array) -> Array:
    """The exponential of any square matrix: a Taylor series of A / 2ⁿ, squared n times."""
    halvings = int(np.log2(1 + np.max(frobenius(a), initial=0))) + 1
    result = identity = np.eye(a.shape[-1])
    for order in range(18, 0, -1):
        result = identity + a @ result / (order * 2**halvings)
    for _ in range(halvings):
        result = result @ result
    return result
