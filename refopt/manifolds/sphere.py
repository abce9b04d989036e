"""The unit sphere: vectors of length 1."""

from dataclasses import dataclass

import numpy as np

from refopt.arrays import Array, Shape, dot, norm, ratio
from refopt.manifolds.manifold import Manifold


@dataclass(frozen=True)
class Sphere(Manifold):
    """Unit vectors along the last axis. Retraction and transport are projections.

    >>> Sphere().distance(np.array([1.0, 0.0]), np.array([0.0, 1.0])) / np.pi
    np.float64(0.5)
    """

    def project(self, x: Array) -> Array:
        """x / ‖x‖. A vector of zeros becomes (1, 0, …, 0)."""
        top = np.max(np.abs(x), axis=-1, keepdims=True)
        # The squares of extreme numbers would leave the range of floats.
        x = np.where((top < 1e-10) | (top > 1e10), ratio(x, top, at_zero=0), x)
        x = np.where(top == 0, np.arange(x.shape[-1]) == 0, x)
        return x / norm(x)

    def project_tangent(self, x: Array, u: Array) -> Array:
        """u − ⟨x, u⟩ x"""
        return u - dot(x, u) * x

    def exp(self, x: Array, u: Array) -> Array:
        """x cos‖u‖ + u sin‖u‖ / ‖u‖"""
        angle = norm(u)
        return x * np.cos(angle) + u * ratio(np.sin(angle), angle, at_zero=1)

    def log(self, x: Array, y: Array) -> Array:
        """The tangent part of y, stretched to the distance.

        Every direction leads to the antipode. The one chosen is towards the axis on which x is
        smallest.
        """
        self.check_has_tangents(x.shape)
        is_far = dot(x, y) < 0
        # Taking off the nearer of x and −x first leaves less to cancel.
        u = self.project_tangent(x, self.project_tangent(x, np.where(is_far, y + x, y - x)))
        axis = np.arange(x.shape[-1]) == np.argmin(np.abs(x), axis=-1, keepdims=True)
        u = np.where(is_far & (norm(u) < 1e-15), self.project_tangent(x, axis), u)
        return u * ratio(self.distance(x, y)[..., None], norm(u), at_zero=1)

    def distance(self, x: Array, y: Array) -> Array:
        """2 · atan2(‖x − y‖, ‖x + y‖), which, unlike arccos⟨x, y⟩, is accurate near 0."""
        return 2 * np.arctan2(norm(x - y), norm(x + y))[..., 0]

    def contains(self, x: Array) -> Array:
        """‖x‖ = 1"""
        return np.abs(norm(x) - 1)[..., 0] <= self.SLACK

    def check_has_tangents(self, shape: Shape) -> None:
        """Raise if this sphere is only the two points 1 and −1, which no path joins."""
        if shape[-1] < 2:
            raise ValueError(f"Sphere.log needs at least two coordinates, got shape {shape}")
