"""The unit sphere: vectors of length 1."""

from dataclasses import dataclass

import numpy as np

from refopt.arrays import Array, dot, norm, ratio
from refopt.manifolds.manifold import Manifold


@dataclass(frozen=True)
class Sphere(Manifold):
    """Unit vectors along the last axis. Retraction and transport are projections.

    >>> Sphere().distance(np.array([1.0, 0.0]), np.array([0.0, 1.0])) / np.pi
    np.float64(0.5)
    """

    def project(self, x: Array) -> Array:
        """x / ‖x‖"""
        return x / norm(x)

    def project_tangent(self, x: Array, u: Array) -> Array:
        """u − ⟨x, u⟩ x"""
        return u - dot(x, u) * x

    def exp(self, x: Array, u: Array) -> Array:
        """x cos‖u‖ + u sin‖u‖ / ‖u‖"""
        angle = norm(u)
        return x * np.cos(angle) + u * ratio(np.sin(angle), angle, at_zero=1)

    def log(self, x: Array, y: Array) -> Array:
        """The tangent part of y − x, stretched to the distance."""
        u = self.project_tangent(x, y - x)
        return u * ratio(self.distance(x, y)[..., None], norm(u), at_zero=1)

    def distance(self, x: Array, y: Array) -> Array:
        """2 · atan2(‖x − y‖, ‖x + y‖), which, unlike arccos⟨x, y⟩, is accurate near 0."""
        return 2 * np.arctan2(norm(x - y), norm(x + y))[..., 0]

    def contains(self, x: Array) -> Array:
        """‖x‖ = 1"""
        return np.abs(norm(x) - 1)[..., 0] <= self.SLACK
