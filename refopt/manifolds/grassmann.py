"""The Grassmann manifold: the subspaces of one dimension p in a space of dimension n.

A subspace is held as any orthonormal basis X, so X and XQ are the same point for every orthogonal
Q. A tangent has XᵀU = 0: it tilts the subspace, and does not turn the basis within it.

Edelman, Arias and Smith (1998), "The Geometry of Algorithms with Orthogonality Constraints".
"""

from dataclasses import dataclass

import numpy as np

from refopt.arrays import Array, ratio
from refopt.manifolds.frames import MaxStep, also_wide, is_frame, nearest_frame, shortened
from refopt.manifolds.manifold import Manifold
from refopt.manifolds.matrices import frobenius, svd


@dataclass(frozen=True)
class Grassmann(Manifold):
    """The spans of n × p matrices with orthonormal columns, or rows if they are wide.

    Transport is projection.

    Args:
        max_step: The retraction shortens a step to this Frobenius norm, as Stiefel's does.

    >>> plane = np.eye(3, 2)
    >>> Grassmann().distance(plane, plane[:, ::-1]).round(9)  # another basis of the same plane
    np.float64(0.0)
    >>> (Grassmann().distance(plane, plane[::-1]) / np.pi).round(9)
    np.float64(0.5)
    """

    max_step: MaxStep = 10.0

    POINT_AXES = 2

    @also_wide
    def project(self, x: Array) -> Array:
        """The polar factor, which has the span of X. A lack of rank is filled up."""
        return nearest_frame(x)

    @also_wide
    def project_tangent(self, x: Array, u: Array) -> Array:
        """U − XXᵀU"""
        return u - x @ (x.mT @ u)

    def retract(self, x: Array, u: Array) -> Array:
        """The polar factor of X + U."""
        return self.project(x + shortened(u, self.max_step))

    @also_wide
    def exp(self, x: Array, u: Array) -> Array:
        """(X Rᵀ cos Θ + L sin Θ) R, where U = L Θ R is a singular value decomposition."""
        left, angles, right = svd(u)
        return (x @ right.mT * np.cos(angles) + left * np.sin(angles)) @ right

    @also_wide
    def log(self, x: Array, y: Array) -> Array:
        """Turn Y's basis to face X's. Then each principal vector goes as on a sphere.

        At a right angle, both ways round are equally short, and one of them is chosen.
        """
        facing = y @ nearest_frame(y.mT @ x)
        left, cosines, _ = svd(x.mT @ facing)
        away = self.project_tangent(x, facing) @ left
        sines = np.sqrt(np.sum(away * away, axis=-2, keepdims=True))
        return away * ratio(np.arctan2(sines, cosines), sines, at_zero=1) @ left.mT

    def distance(self, x: Array, y: Array) -> Array:
        """The norm of the principal angles, whose cosines are the singular values of XᵀY."""
        return frobenius(self.log(x, y))[..., 0, 0]

    def contains(self, x: Array) -> Array:
        """XᵀX = I"""
        return is_frame(x, self.SLACK)
