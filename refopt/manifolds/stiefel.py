"""The Stiefel manifold: matrices with orthonormal columns, in the Euclidean metric.

Edelman, Arias and Smith (1998), "The Geometry of Algorithms with Orthogonality Constraints".
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from refopt.arrays import Array
from refopt.configuration import Dialects
from refopt.manifolds.frames import MaxStep, also_wide, is_frame, nearest_frame, shortened
from refopt.manifolds.manifold import Manifold
from refopt.manifolds.matrices import expm, frobenius, is_finite, svd, sym
from refopt.manifolds.stiefel_paths import LARGEST_MISS, first_velocity, refuse_unjoined


@dataclass(frozen=True)
class Stiefel(Manifold):
    """n × p matrices with XᵀX = I over the last two axes. Transport is projection.

    A wide matrix has orthonormal rows, and every map treats it as its transpose.

    Args:
        retraction: "polar" goes to the nearest point to X + U, and a GPU can find that with
            matrix products. "qr" orthonormalizes the columns of X + U from left to right.
        max_step: The polar retraction shortens a step to this Frobenius norm, so that a fixed
            number of products is always enough.

    >>> Stiefel().retract(np.array([[1.0], [0.0]]), np.array([[0.0], [0.75]]))
    array([[0.8],
           [0.6]])
    """

    retraction: Literal["polar", "qr"] = "polar"
    max_step: MaxStep = 10.0

    POINT_AXES = 2

    @also_wide
    def project(self, x: Array) -> Array:
        """The polar factor: X with all its singular values set to 1, those that are 0 too."""
        return nearest_frame(x)

    @also_wide
    def project_tangent(self, x: Array, u: Array) -> Array:
        """U − X sym(XᵀU)"""
        return u - x @ sym(x.mT @ u)

    @also_wide
    def retract(self, x: Array, u: Array) -> Array:
        """The polar factor of X + U, or its Q factor with a positive diagonal in R."""
        if self.retraction == "polar":
            return self.project(x + shortened(u, self.max_step))
        q, r = np.linalg.qr(x + u)
        signs = np.where(np.diagonal(r, axis1=-2, axis2=-1) < 0, -1, 1)[..., None, :]
        return np.where(is_finite(x + u), q * signs, np.nan)

    @also_wide
    def exp(self, x: Array, u: Array) -> Array:
        """expm(UXᵀ − XUᵀ) · X · expm(−XᵀU)

        The first factor turns only the span of X and U, so it is computed in a basis of that.
        """
        x, u = np.broadcast_arrays(x, u, subok=True)
        basis, _, _ = svd(np.concatenate([x, u / np.maximum(frobenius(u), 1)], axis=-1))
        x, u = basis.mT @ x, basis.mT @ u
        return basis @ expm(u @ x.mT - x @ u.mT) @ x @ expm(-x.mT @ u)

    @also_wide
    def log(self, x: Array, y: Array) -> Array:
        """There is no closed form, so `stiefel_paths` searches for the geodesic.

        Raises:
            ValueError: None was found. Square matrices are joined by one only if their
                determinants have the same sign.
        """
        x, y = np.broadcast_arrays(x, y, subok=True)
        u = first_velocity(x, y, self.project_tangent)
        arrives = np.all(np.abs(self.exp(x, u) - y) <= LARGEST_MISS, axis=(-2, -1), keepdims=True)
        refuse_unjoined(int(np.sum(is_finite(x + y) & ~arrives)), x.shape[-2] == x.shape[-1])
        return u

    def distance(self, x: Array, y: Array) -> Array:
        """The norm of `log`."""
        return frobenius(self.log(x, y))[..., 0, 0]

    def contains(self, x: Array) -> Array:
        """XᵀX = I"""
        return is_frame(x, self.SLACK)

    DIALECTS: ClassVar[Dialects] = {
        "geoopt": {"retraction": "qr"},
        "manopt-rs": {"retraction": "qr"},
    }
