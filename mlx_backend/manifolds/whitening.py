"""A positive definite X = FFᵀ taken apart, as in `refopt.manifolds.spd`: F = D√C."""

from functools import cached_property

import mlx.core as mx

from mlx_backend.manifolds import spectral
from mlx_backend.manifolds.matrices import largest, sym, transposed
from mlx_backend.manifolds.spectral import chain


class Whitening:
    """Moves matrices between the point X and the identity.

    Attributes:
        deviations: D, as a column. Any D would give the same maps, so it has no gradient.
        units: What X is divided by to give C.
        correlation: C.
    """

    def __init__(self, x: mx.array) -> None:
        diagonal = mx.diagonal(mx.stop_gradient(x), axis1=-2, axis2=-1)[..., None]
        self.deviations = mx.sqrt(mx.where(diagonal > 0, diagonal, mx.nan))
        self.units = self.deviations * transposed(self.deviations)
        self.correlation = sym(x / self.units)

    @cached_property
    def root(self) -> mx.array:
        """√C"""
        return spectral.sqrtm(self.correlation)

    @cached_property
    def inverse_root(self) -> mx.array:
        """The inverse of √C."""
        return spectral.inverse_sqrtm(self.correlation)

    def roundness(self) -> mx.array:
        """The least eigenvalue of C over its largest."""
        values = spectral.eigenvalues(self.correlation)
        return values[..., :1] / values[..., -1:]

    def whiten(self, a: mx.array) -> mx.array:
        """F⁻¹AF⁻ᵀ"""
        return chain(self.inverse_root, a / self.units, self.inverse_root)

    def colour(self, a: mx.array) -> mx.array:
        """FAFᵀ"""
        return sym(chain(self.root, a, self.root)) * self.units

    def factor_of(self, other: "Whitening") -> tuple[mx.array, mx.array]:
        """B and s such that the other point whitens to s²BBᵀ. Only s² could overflow."""
        growth = other.deviations / self.deviations
        scale = largest(growth)
        return chain(self.inverse_root, growth / scale * other.root), scale
