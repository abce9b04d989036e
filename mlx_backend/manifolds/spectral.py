"""Functions of symmetric matrices, with gradients that are right at repeated eigenvalues.

The derivative of f(A) scales each element of a change, written in A's eigenvectors, by the slope
of f between two eigenvalues (Daleckii and Krein, 1965). The slopes here never divide 0 by 0.

All of it runs on the CPU, since Metal has no decompositions. Each gradient decomposes its matrix
anew. MLX cannot differentiate that, so a second derivative raises, as forward mode does.
"""

import functools
from collections.abc import Callable
from typing import cast

import mlx.core as mx

from mlx_backend.kernels.workarounds import unmerged_zero
from mlx_backend.manifolds.matrices import identity_like, is_finite, largest, sym, transposed
from mlx_backend.manifolds.vectors import ratio

Function = Callable[[mx.array], mx.array]
Slope = Callable[[mx.array, mx.array], mx.array]


def chain(*matrices: mx.array) -> mx.array:
    """Their product. A GPU may multiply only 11 bits, which would lose the small eigenvalues."""
    return functools.reduce(functools.partial(mx.matmul, stream=mx.cpu), matrices)


def eigenvalues(a: mx.array) -> mx.array:
    """Those of sym(A) as a rising row, without a gradient."""
    return eigh(mx.stop_gradient(a))[0]


def sqrtm(a: mx.array) -> mx.array:
    """The square root of a positive definite matrix."""
    return _on_eigenvalues(mx.sqrt, lambda s, t: 1 / (mx.sqrt(s) + mx.sqrt(t)), a)


def inverse_sqrtm(a: mx.array) -> mx.array:
    """The inverse of that."""
    return _on_eigenvalues(mx.rsqrt, lambda s, t: -1 / (s * mx.sqrt(t) + t * mx.sqrt(s)), a)


def symmetric_expm(a: mx.array) -> mx.array:
    """The exponential of sym(A)."""

    def slope(s: mx.array, t: mx.array) -> mx.array:
        fall = -mx.abs(s - t)
        return mx.exp(mx.maximum(s, t)) * ratio(mx.expm1(fall), fall, 1)

    return _on_eigenvalues(mx.exp, slope, a)


def gram_sqrtm(b: mx.array) -> mx.array:
    """The square root of BBᵀ."""
    return _on_singular_values(lambda values: values, lambda s, t: mx.ones_like(s + t), b)


def gram_logm(b: mx.array) -> mx.array:
    """The logarithm of BBᵀ."""

    def slope(s: mx.array, t: mx.array) -> mx.array:
        low, gap = mx.minimum(s, t), mx.abs(s - t)
        return 2 * ratio(mx.log1p(gap / low), gap, 1 / low)

    return _on_singular_values(lambda values: 2 * mx.log(values), slope, b)


def clipped(function: Function, a: mx.array) -> mx.array:
    """A symmetric A with its eigenvalues mapped by a function that keeps, negates or clips each.

    Only the change is built from eigenvectors, so a matrix that needs none keeps every bit.
    """

    @mx.custom_function
    def mapped(a: mx.array) -> mx.array:
        old, vectors = eigh(a)
        new = function(old)
        # After a large fall, adding the change to A would cancel.
        kept = largest(old) <= 2 * largest(new)
        return kept * a + sym(chain(vectors * (new - kept * old), transposed(vectors)))

    @mapped.vjp
    def _(a: mx.array, cotangent: mx.array, _: mx.array) -> mx.array:
        old, vectors = eigh(a)
        new, turned = function(old), chain(transposed(vectors), sym(cotangent), vectors)
        gap, own = old - transposed(old), mx.where(new == mx.abs(old), mx.sign(old), 0)
        slopes = ratio(new - transposed(new), gap, own)
        # A floor may depend on the largest eigenvalue, so the diagonal takes the full chain rule.
        diagonal = mx.diagonal(turned, axis1=-2, axis2=-1)[..., None, :]
        (diagonal,) = mx.vjp(function, [old], [diagonal])[1]
        turned = mx.where(identity_like(a) == 1, diagonal, slopes * turned)
        return sym(chain(vectors, turned, transposed(vectors)))

    return cast(mx.array, mapped(a))


def _on_eigenvalues(function: Function, slope: Slope, a: mx.array) -> mx.array:
    @mx.custom_function
    def mapped(a: mx.array) -> mx.array:
        values, vectors = eigh(a)
        return sym(chain(vectors * function(values), transposed(vectors)))

    @mapped.vjp
    def _(a: mx.array, cotangent: mx.array, _: mx.array) -> mx.array:
        values, vectors = eigh(a)
        turned = chain(transposed(vectors), sym(cotangent), vectors)
        return sym(chain(vectors, slope(values, transposed(values)) * turned, transposed(vectors)))

    return cast(mx.array, mapped(a))


def _on_singular_values(function: Function, slope: Slope, b: mx.array) -> mx.array:
    """A function of √(BBᵀ). Forming BBᵀ would lose half the digits of its small eigenvalues."""

    @mx.custom_function
    def mapped(b: mx.array) -> mx.array:
        left, values, _ = _svd(b)
        return sym(chain(left * function(values), transposed(left)))

    @mapped.vjp
    def _(b: mx.array, cotangent: mx.array, _: mx.array) -> mx.array:
        left, values, right = _svd(b)
        turned, others = chain(transposed(left), sym(cotangent), left), transposed(values)
        return chain(left, slope(values, others) * (2 * values / (values + others)) * turned, right)

    return cast(mx.array, mapped(b))


def eigh(a: mx.array) -> tuple[mx.array, mx.array]:
    """The eigenvalues of sym(A) as a rising row, NaN unless A is finite, and the eigenvectors."""
    values, vectors = mx.linalg.eigh(for_lapack(sym(a)), stream=mx.cpu)
    return mx.where(is_finite(sym(a)), values[..., None, :], mx.nan), vectors


def _svd(b: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    left, values, right = mx.linalg.svd(for_lapack(b), stream=mx.cpu)
    # Rounding can take the least singular value to zero, which has no logarithm.
    values = mx.maximum(values[..., None, :], 1e-36)
    return left, mx.where(is_finite(b), values, mx.nan), right


def for_lapack(a: mx.array) -> mx.array:
    """Zeros for a matrix that is not finite, which would end the process even in a skipped step."""
    return mx.where(is_finite(a), a, unmerged_zero())
