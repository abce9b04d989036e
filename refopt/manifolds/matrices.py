"""Matrix functions over the last two axes. A matrix that is not finite spoils only itself."""

from collections.abc import Callable

import numpy as np

from refopt.arrays import Array


def sym(a: Array) -> Array:
    """The symmetric part (A + Aᵀ) / 2."""
    return (a + a.mT) / 2


def frobenius(a: Array) -> Array:
    """The Frobenius norm. Both axes are kept."""
    return np.sqrt(np.sum(a * a, axis=(-2, -1), keepdims=True))


def is_finite(a: Array) -> Array:
    """For each matrix, whether all its elements are finite. Both axes are kept."""
    return np.all(np.isfinite(a), axis=(-2, -1), keepdims=True)


def eigh(a: Array) -> tuple[Array, Array]:
    """The rising eigenvalues of sym(A) as a row, and its eigenvectors as columns."""
    values, vectors = np.linalg.eigh(np.where(is_finite(a), sym(a), 0))
    return np.where(is_finite(a), values[..., None, :], np.nan), vectors


def svd(a: Array) -> tuple[Array, Array, Array]:
    """L, the falling singular values σ as a row, and R, such that A = (L · σ) R."""
    left, values, right = np.linalg.svd(np.where(is_finite(a), a, 0), full_matrices=False)
    return np.where(is_finite(a), left, np.nan), values[..., None, :], right


def on_eigenvalues(function: Callable[[Array], Array], a: Array) -> Array:
    """A function of a symmetric matrix: the same eigenvectors, with mapped eigenvalues."""
    values, vectors = eigh(a)
    return sym(vectors * function(values) @ vectors.mT)


def expm(a: Array) -> Array:
    """The exponential of any square matrix: a Taylor series of A / 2ⁿ, squared n times."""
    _, halvings = np.frexp(1 + frobenius(np.asarray(np.where(is_finite(a), a, 0))))
    result = identity = np.eye(a.shape[-1])
    for order in range(18, 0, -1):
        result = identity + a @ result / (order * 2.0**halvings)
    for done in range(np.max(halvings, initial=0)):
        result = np.where(done < halvings, result @ result, result)
    return result
