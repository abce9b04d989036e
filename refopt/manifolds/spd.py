"""Symmetric positive definite matrices, in the affine-invariant metric.

Every point looks like the identity after whitening: if X = FFᵀ, a tangent U becomes F⁻¹UF⁻ᵀ. Each
map below whitens, does what it would do at the identity, and goes back. Any such F gives the same
result. Here F = D√C, where D has the roots of X's diagonal and C = D⁻¹XD⁻¹ is X's correlation
matrix. C has no units, so neither the scale of X nor that of any one coordinate costs accuracy.

Pennec, Fillard and Ayache (2006), "A Riemannian Framework for Tensor Computing".
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from refopt.arrays import Array, Shape, ratio
from refopt.manifolds.manifold import LARGEST_GRADIENT, Manifold
from refopt.manifolds.matrices import eigh, frobenius, on_eigenvalues, svd, sym
from refopt.validation import NonNegative

# An eigenvalue below this share of the largest is lost in float64's rounding.
RESOLUTION = 2.0**-49


@dataclass(frozen=True)
class SPD(Manifold):
    """n × n matrices with positive eigenvalues over the last two axes.

    No eigenvalue is bounded unless you ask for it. Steps only keep to what float32 can hold.

    Args:
        min_eigenvalue: `project`, and so every step, keeps eigenvalues above this.
        max_eigenvalue: It keeps them below this.
        max_condition: It keeps them within this factor of the largest. This takes the place of
            `SAFE_CONDITION`.

    >>> SPD().distance(np.eye(2), np.diag(np.exp([3.0, 4.0]))).round(9)
    np.float64(5.0)
    """

    min_eigenvalue: NonNegative = 0.0
    max_eigenvalue: float = math.inf
    max_condition: float = math.inf

    POINT_AXES = 2
    # A step is at most this long. It takes no diagonal element above SAFE_SCALE or below its
    # reciprocal, and the condition number of the correlation matrix not above SAFE_CONDITION.
    LONGEST_STEP: ClassVar[float] = 1e3
    SAFE_SCALE: ClassVar[float] = 1e30
    SAFE_CONDITION: ClassVar[float] = 1e5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.min_eigenvalue < self.max_eigenvalue:
            raise ValueError("SPD: min_eigenvalue must be below max_eigenvalue")
        if not self.max_condition >= 1:
            raise ValueError(f"SPD: max_condition must be at least 1, got {self.max_condition}")

    def project(self, x: Array) -> Array:
        """The symmetric part, with the magnitudes of its eigenvalues, kept within the bounds.

        A singular matrix is lifted to `SAFE_CONDITION`. Zeros become the identity, or
        `min_eigenvalue` times it.
        """

        def positive(values: Array) -> Array:
            top = np.max(np.abs(values), axis=-1, keepdims=True)
            floor = top / (
                self.SAFE_CONDITION if self.max_condition == math.inf else 1 / RESOLUTION
            )
            return np.where(top == 0, self.min_eigenvalue or 1, np.maximum(np.abs(values), floor))

        x = sym(x)
        return self._bounded(np.where(_roundness(x) > RESOLUTION, x, on_eigenvalues(positive, x)))

    def project_tangent(self, x: Array, u: Array) -> Array:
        """sym(U)"""
        return sym(u)

    def riemannian_gradient(self, x: Array, g: Array) -> Array:
        """X sym(G) X"""
        return sym(x @ sym(g) @ x)

    def inner(self, x: Array, u: Array, v: Array) -> Array:
        """tr(X⁻¹ U X⁻¹ V)"""
        return np.sum(_whiten(x, u) * _whiten(x, v), axis=(-2, -1), keepdims=True)

    def bounded_gradient(self, x: Array, g: Array) -> Array:
        """Here the bound is on G in the units of X, since a small X has large gradients."""
        size = np.sum(np.abs(g * _units(x)), axis=(-2, -1), keepdims=True)
        return np.where(size > LARGEST_GRADIENT, g * ratio(LARGEST_GRADIENT, size, 1), g)

    def decay_gradient(self, x: Array) -> Array:
        """X⁻¹, the gradient of log det X. Weight decay then takes the same share off any X."""
        inverse = _inverse_factor(x)
        return inverse.mT @ inverse

    def retract(self, x: Array, u: Array) -> Array:
        """X + U + U X⁻¹ U / 2, which is positive definite for every step."""
        u = u * (self.LONGEST_STEP / np.maximum(frobenius(_whiten(x, u)), self.LONGEST_STEP))
        half = _inverse_factor(x) @ u
        return self._bounded(self._safe(x, sym(x + u + half.mT @ half / 2)))

    def transport(self, x: Array, y: Array, v: Array) -> Array:
        """Parallel transport: E V Eᵀ, with E = √(Y X⁻¹)"""
        vectors, roots = _whitened_root(x, y)
        e = _factor(x) @ (vectors * roots @ vectors.mT) @ _inverse_factor(x)
        return sym(e @ v @ e.mT)

    def exp(self, x: Array, u: Array) -> Array:
        """F expm(F⁻¹UF⁻ᵀ) Fᵀ, with FFᵀ = X"""
        return _colour(x, on_eigenvalues(np.exp, _whiten(x, u)))

    def log(self, x: Array, y: Array) -> Array:
        """F logm(F⁻¹YF⁻ᵀ) Fᵀ"""
        return _colour(x, _whitened_log(x, y))

    def distance(self, x: Array, y: Array) -> Array:
        """‖logm(F⁻¹YF⁻ᵀ)‖"""
        return frobenius(_whitened_log(x, y))[..., 0, 0]

    def contains(self, x: Array) -> Array:
        """X is symmetric and its eigenvalues are positive."""
        symmetric = frobenius(x - x.mT) <= self.SLACK * frobenius(x)
        return (symmetric & (_roundness(x) > 0))[..., 0, 0]

    def random(self, shape: Shape, rng: np.random.Generator) -> Array:
        """Points about one unit of distance from the identity."""
        self.check_shape(shape)
        return self._bounded(on_eigenvalues(np.exp, rng.standard_normal(shape) / shape[-1]))

    def check_shape(self, shape: Shape) -> None:
        """Points are square."""
        super().check_shape(shape)
        if shape[-2] != shape[-1]:
            raise ValueError(f"SPD needs square matrices, got shape {shape}")

    def _safe(self, x: Array, y: Array) -> Array:
        """Y, kept within float32's reach. A start X that is beyond it is not pulled back."""
        least = 1 / self.SAFE_CONDITION if self.max_condition == math.inf else RESOLUTION
        # The margin is for a point that an earlier step left at the limit, and that was rounded.
        least_share = np.where(_roundness(x) > 0.75 * least, least, RESOLUTION)
        values, vectors = eigh(y / _units(y))
        lift = np.maximum(least_share * values[..., -1:] - values, 0)
        y = y + _units(y) * sym(vectors * lift @ vectors.mT)
        lowest = np.minimum(_deviations(x), self.SAFE_SCALE**-0.5)
        highest = np.maximum(_deviations(x), self.SAFE_SCALE**0.5)
        shrink = np.minimum(np.maximum(_deviations(y), lowest), highest) / _deviations(y)
        return y * (shrink * shrink.mT)

    def _bounded(self, x: Array) -> Array:
        if not self.non_defaults():
            return x
        values, vectors = eigh(x)
        bounded = np.minimum(values, self.max_eigenvalue)
        floor = np.maximum(bounded[..., -1:] / self.max_condition, self.min_eigenvalue)
        bounded = np.maximum(bounded, floor)
        within = np.all(bounded == values, axis=-1, keepdims=True)
        return np.where(within, x, sym(vectors * bounded @ vectors.mT))


def _deviations(x: Array) -> Array:
    """D, as a column. Where the diagonal of X is not positive, it is NaN."""
    diagonal = np.diagonal(x, axis1=-2, axis2=-1)[..., None]
    return np.sqrt(np.where(diagonal > 0, diagonal, np.nan))


def _units(x: Array) -> Array:
    """What X is divided by to give C."""
    return _deviations(x) * _deviations(x).mT


def _roundness(x: Array) -> Array:
    """The least eigenvalue of C over its largest."""
    values, _ = eigh(x / _units(x))
    return values[..., :1] / values[..., -1:]


def _factor(x: Array) -> Array:
    return _deviations(x) * on_eigenvalues(np.sqrt, x / _units(x))


def _inverse_factor(x: Array) -> Array:
    return on_eigenvalues(lambda values: 1 / np.sqrt(values), x / _units(x)) / _deviations(x).mT


def _whiten(x: Array, a: Array) -> Array:
    inverse = _inverse_factor(x)
    return inverse @ a @ inverse.mT


def _colour(x: Array, a: Array) -> Array:
    factor = _factor(x)
    return sym(factor @ a @ factor.mT)


def _whitened_root(x: Array, y: Array) -> tuple[Array, Array]:
    """The eigenvectors and eigenvalues of √(F⁻¹YF⁻ᵀ). Factors lose fewer digits than products."""
    vectors, roots, _ = svd(_inverse_factor(x) @ _factor(y))
    return vectors, roots


def _whitened_log(x: Array, y: Array) -> Array:
    vectors, roots = _whitened_root(x, y)
    return sym(vectors * (2 * np.log(roots)) @ vectors.mT)
