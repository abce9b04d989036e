"""Flat space, in which the Riemannian rules are the ordinary ones."""

from dataclasses import dataclass

import numpy as np

from refopt.arrays import Array
from refopt.manifolds.manifold import Manifold


@dataclass(frozen=True)
class Euclidean(Manifold):
    """Each element is a point of its own, so each has its own second moment and distance."""

    POINT_AXES = 0

    def project(self, x: Array) -> Array:
        """x"""
        return x

    def project_tangent(self, x: Array, u: Array) -> Array:
        """u"""
        return u

    def bounded_gradient(self, x: Array, g: Array) -> Array:
        """g, as in the ordinary rules."""
        return g

    def exp(self, x: Array, u: Array) -> Array:
        """x + u"""
        return x + u

    def log(self, x: Array, y: Array) -> Array:
        """y − x"""
        return y - x

    def distance(self, x: Array, y: Array) -> Array:
        """|y − x|"""
        return np.abs(y - x)

    def contains(self, x: Array) -> Array:
        """x is finite."""
        return np.isfinite(x)
