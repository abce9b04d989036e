"""Symmetric positive definite matrices, in the affine-invariant metric.

Every point looks like the identity after whitening: with H = √X, a tangent U becomes H⁻¹UH⁻¹.
Each map below whitens, does what it would do at the identity, and goes back.

Pennec, Fillard and Ayache (2006), "A Riemannian Framework for Tensor Computing".
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from refopt.arrays import Array, Shape
from refopt.manifolds.manifold import Manifold
from refopt.manifolds.matrices import frobenius, on_eigenvalues, sym
from refopt.validation import Positive, Range


@dataclass(frozen=True)
class SPD(Manifold):
    """n × n matrices with positive eigenvalues over the last two axes.

    Args:
        min_eigenvalue: `project`, and so every step, keeps eigenvalues above this.
        max_eigenvalue: It keeps them below this.
        max_condition: It keeps them within this factor of the largest, below which float32
            cannot tell their sign.

    >>> SPD().distance(np.eye(2), np.diag(np.exp([3.0, 4.0]))).round(9)
    np.float64(5.0)
    """

    min_eigenvalue: Positive = 1e-6
    max_eigenvalue: Positive = 1e6
    max_condition: Annotated[float, Range(1)] = 1e5

    POINT_AXES = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_eigenvalue >= self.max_eigenvalue:
            raise ValueError("SPD: min_eigenvalue must be below max_eigenvalue")

    def project(self, x: Array) -> Array:
        """The symmetric part, with the magnitudes of its eigenvalues, kept within the bounds."""

        def bounded(values: Array) -> Array:
            values = np.minimum(np.abs(values), self.max_eigenvalue)
            floor = np.max(values, axis=-1, keepdims=True) / self.max_condition
            return np.maximum(values, np.maximum(floor, self.min_eigenvalue))

        return on_eigenvalues(bounded, x)

    def project_tangent(self, x: Array, u: Array) -> Array:
        """sym(U)"""
        return sym(u)

    def riemannian_gradient(self, x: Array, g: Array) -> Array:
        """X sym(G) X"""
        return sym(x @ sym(g) @ x)

    def inner(self, x: Array, u: Array, v: Array) -> Array:
        """tr(X⁻¹ U X⁻¹ V)"""
        return np.sum(_whiten(x, u) * _whiten(x, v), axis=(-2, -1), keepdims=True)

    def retract(self, x: Array, u: Array) -> Array:
        """X + U + U X⁻¹ U / 2, which is positive definite for every step."""
        return self.project(x + u + u @ on_eigenvalues(np.reciprocal, x) @ u / 2)

    def transport(self, x: Array, y: Array, v: Array) -> Array:
        """Parallel transport: E V Eᵀ, with E = √(Y X⁻¹)"""
        e = _at_identity(np.sqrt, x, y) @ on_eigenvalues(np.reciprocal, x)
        return sym(e @ v @ e.mT)

    def exp(self, x: Array, u: Array) -> Array:
        """H expm(H⁻¹UH⁻¹) H"""
        return _at_identity(np.exp, x, u)

    def log(self, x: Array, y: Array) -> Array:
        """H logm(H⁻¹YH⁻¹) H"""
        return _at_identity(np.log, x, y)

    def distance(self, x: Array, y: Array) -> Array:
        """‖logm(H⁻¹YH⁻¹)‖"""
        return frobenius(on_eigenvalues(np.log, _whiten(x, y)))[..., 0, 0]

    def contains(self, x: Array) -> Array:
        """X is symmetric and its eigenvalues are positive."""
        symmetric = (frobenius(x - x.mT) <= self.SLACK * frobenius(x))[..., 0, 0]
        return symmetric & (np.linalg.eigvalsh(np.nan_to_num(sym(x)))[..., 0] > 0)

    def random(self, shape: Shape, rng: np.random.Generator) -> Array:
        """Points about one unit of distance from the identity."""
        return on_eigenvalues(np.exp, rng.standard_normal(shape) / shape[-1])

    def check_shape(self, shape: Shape) -> None:
        """Points are square."""
        super().check_shape(shape)
        if shape[-2] != shape[-1]:
            raise ValueError(f"SPD needs square matrices, got shape {shape}")


def _whiten(x: Array, a: Array) -> Array:
    inverse_root = on_eigenvalues(lambda values: 1 / np.sqrt(values), x)
    return inverse_root @ a @ inverse_root


def _at_identity(function: Callable[[Array], Array], x: Array, a: Array) -> Array:
    root = on_eigenvalues(np.sqrt, x)
    return sym(root @ on_eigenvalues(function, _whiten(x, a)) @ root)
