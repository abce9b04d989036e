"""The Stiefel manifold: matrices with orthonormal columns, in the Euclidean metric.

Edelman, Arias and Smith (1998), "The Geometry of Algorithms with Orthogonality Constraints".
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np

from refopt.arrays import Array, Shape
from refopt.configuration import Dialects
from refopt.manifolds.manifold import Manifold
from refopt.manifolds.matrices import expm, frobenius, sym
from refopt.validation import Range


@dataclass(frozen=True)
class Stiefel(Manifold):
    """n × p matrices with XᵀX = I over the last two axes, n ≥ p. Transport is projection.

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
    max_step: Annotated[float, Range(0, 101, open=True)] = 10.0

    POINT_AXES = 2

    def project(self, x: Array) -> Array:
        """The polar factor: X with all its singular values set to 1."""
        left, _, right = np.linalg.svd(x, full_matrices=False)
        return left @ right

    def project_tangent(self, x: Array, u: Array) -> Array:
        """U − X sym(XᵀU)"""
        return u - x @ sym(x.mT @ u)

    def retract(self, x: Array, u: Array) -> Array:
        """The polar factor of X + U, or its Q factor with a positive diagonal in R."""
        if self.retraction == "polar":
            return self.project(x + u * (self.max_step / np.maximum(frobenius(u), self.max_step)))
        q, r = np.linalg.qr(x + u)
        return q * np.where(np.diagonal(r, axis1=-2, axis2=-1) < 0, -1, 1)[..., None, :]

    def exp(self, x: Array, u: Array) -> Array:
        """[X U] · expm([[A, −UᵀU], [I, A]])[:, :p] · expm(−A), with A = XᵀU"""
        x, u = np.broadcast_arrays(x, u, subok=True)
        a, p = x.mT @ u, x.shape[-1]
        upper = np.concatenate([a, -u.mT @ u], axis=-1)
        lower = np.concatenate([np.eye(p) + 0 * a, a], axis=-1)
        flow = expm(np.concatenate([upper, lower], axis=-2))[..., :p]
        return np.concatenate([x, u], axis=-1) @ flow @ expm(-a)

    def log(self, x: Array, y: Array) -> Array:
        """There is no closed form: aim, see by how much `exp` misses, and correct.

        This finds points up to a distance of about 1. Where it does not, the result is NaN.
        """
        u = self.project_tangent(x, y - x)
        for _ in range(40):
            miss = y - self.exp(x, u)
            u = u + self.project_tangent(x, miss)
        return np.where(frobenius(miss) <= self.SLACK, u, np.nan)

    def distance(self, x: Array, y: Array) -> Array:
        """The norm of `log`."""
        return frobenius(self.log(x, y))[..., 0, 0]

    def contains(self, x: Array) -> Array:
        """XᵀX = I"""
        return np.all(np.abs(x.mT @ x - np.eye(x.shape[-1])) <= self.SLACK, axis=(-2, -1))

    def check_shape(self, shape: Shape) -> None:
        """There can be no more orthonormal columns than rows."""
        super().check_shape(shape)
        if shape[-2] < shape[-1]:
            raise ValueError(f"Stiefel needs at least as many rows as columns, got shape {shape}")

    DIALECTS: ClassVar[Dialects] = {
        "geoopt": {"retraction": "qr"},
        "manopt-rs": {"retraction": "qr"},
    }
