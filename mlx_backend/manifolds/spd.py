"""Symmetric positive definite matrices. Eigenvectors come from the CPU: Metal has no `eigh`."""

from collections.abc import Callable

import mlx.core as mx

import refopt
from mlx_backend.kernels.sums import total
from mlx_backend.kernels.workarounds import kernel_input, unmerged_zero
from mlx_backend.manifolds.manifold import Manifold
from mlx_backend.manifolds.matrices import frobenius, sym, transposed
from refopt.arrays import Shape

Function = Callable[[mx.array], mx.array]


class SPD(Manifold):
    """`refopt.SPD` on MLX, with its bounds as arguments. Its maps are not differentiable."""

    SPEC = refopt.SPD

    def project(self, x: mx.array) -> mx.array:
        def bounded(values: mx.array) -> mx.array:
            values = mx.minimum(mx.abs(values), kernel_input(self.spec.max_eigenvalue))
            floor = values.max(-1, keepdims=True) / kernel_input(self.spec.max_condition)
            return mx.maximum(values, mx.maximum(floor, kernel_input(self.spec.min_eigenvalue)))

        return _on_eigenvalues(bounded, x)

    def project_tangent(self, x: mx.array, u: mx.array) -> mx.array:
        return sym(u)

    def riemannian_gradient(self, x: mx.array, g: mx.array) -> mx.array:
        return sym(_product(x, sym(g), x))

    def inner(self, x: mx.array, u: mx.array, v: mx.array) -> mx.array:
        return total(_whiten(x, u) * _whiten(x, v), (-2, -1))

    def retract(self, x: mx.array, u: mx.array) -> mx.array:
        return self.project(x + u + _product(u, _on_eigenvalues(mx.reciprocal, x), u) / 2)

    def transport(self, x: mx.array, y: mx.array, v: mx.array) -> mx.array:
        # Rounding can take the least eigenvalue of the whitened Y below zero.
        turn = _on_eigenvalues(lambda values: mx.sqrt(mx.abs(values)), _whiten(x, y))
        return _colour(x, _product(turn, _whiten(x, v), turn))

    def exp(self, x: mx.array, u: mx.array) -> mx.array:
        return _colour(x, _on_eigenvalues(mx.exp, _whiten(x, u)))

    def log(self, x: mx.array, y: mx.array) -> mx.array:
        return _colour(x, _on_eigenvalues(mx.log, _whiten(x, y)))

    def distance(self, x: mx.array, y: mx.array) -> mx.array:
        return frobenius(_on_eigenvalues(mx.log, _whiten(x, y))).squeeze((-2, -1))

    def contains(self, x: mx.array) -> mx.array:
        symmetric = frobenius(x - transposed(x)) <= self.spec.SLACK * frobenius(x)
        return symmetric.squeeze((-2, -1)) & (_eigh(x)[0][..., 0] > 0)

    def random(self, shape: Shape, key: mx.array | None = None) -> mx.array:
        return _on_eigenvalues(mx.exp, mx.random.normal(shape, key=key) / shape[-1])


def _product(a: mx.array, b: mx.array, c: mx.array) -> mx.array:
    # A GPU may multiply only 11 bits of each number, which loses the small eigenvalues.
    return mx.matmul(mx.matmul(a, b, stream=mx.cpu), c, stream=mx.cpu)


def _eigh(a: mx.array) -> tuple[mx.array, mx.array]:
    # LAPACK's failure on a NaN would end the process, even in a step that is to be skipped.
    finite = mx.isfinite(a).all((-2, -1), keepdims=True)
    values, vectors = mx.linalg.eigh(mx.where(finite, sym(a), unmerged_zero()), stream=mx.cpu)
    return mx.where(finite.squeeze(-1), values, mx.nan), vectors


def _on_eigenvalues(function: Function, a: mx.array) -> mx.array:
    values, vectors = _eigh(a)
    scaled = vectors * function(values)[..., None, :]
    return sym(mx.matmul(scaled, transposed(vectors), stream=mx.cpu))


def _whiten(x: mx.array, a: mx.array) -> mx.array:
    inverse_root = _on_eigenvalues(mx.rsqrt, x)
    return _product(inverse_root, a, inverse_root)


def _colour(x: mx.array, a: mx.array) -> mx.array:
    root = _on_eigenvalues(mx.sqrt, x)
    return sym(_product(root, a, root))
