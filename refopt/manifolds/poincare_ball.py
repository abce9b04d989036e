"""The Poincaré ball: hyperbolic space, drawn inside a ball.

Lengths at x are the Euclidean ones times λ = 2 / (1 − c‖x‖²), so the rim is infinitely far away.
There is exponentially much room toward it, as there is among the leaves of a tree.

Ganea, Bécigneul and Hofmann (2018), "Hyperbolic Neural Networks".
"""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

import numpy as np

from refopt.arrays import Array, Shape, dot, norm, ratio
from refopt.configuration import Dialects
from refopt.manifolds.hyperbolic import Hyperbolic, check_matrix, spatial_centroid
from refopt.validation import Positive, Range


@dataclass(frozen=True)
class PoincareBall(Hyperbolic):
    """The open ball of radius 1 / √c along the last axis.

    Args:
        c: The curvature is −c.
        margin: Points stay this share of the radius away from the rim.

    >>> np.exp(PoincareBall().distance(np.zeros(2), np.array([0.5, 0.0]))).round(9)  # 1.5 / 0.5
    np.float64(3.0)
    """

    c: Positive = 1.0
    margin: Annotated[float, Range(0, 1, open=True)] = 1e-5

    @property
    def curvature(self) -> float:
        """c"""
        return self.c

    def with_curvature(self, curvature: float) -> Self:
        """The ball with this c."""
        return replace(self, c=curvature)

    def gap(self, x: Array) -> Array:
        """1 − c‖x‖², which is 2 / λ."""
        return np.maximum(1 - self.c * dot(x, x), 1e-15)

    def project(self, x: Array) -> Array:
        """x, shortened to the margin if it lies beyond."""
        radius = (1 - self.margin) / np.sqrt(self.c)
        return np.where(norm(x) > radius, x * ratio(radius, norm(x), at_zero=1), x)

    def project_tangent(self, x: Array, u: Array) -> Array:
        """Every vector is tangent."""
        return u

    def riemannian_gradient(self, x: Array, g: Array) -> Array:
        """g / λ²"""
        return g * (self.gap(x) / 2) ** 2

    def inner(self, x: Array, u: Array, v: Array) -> Array:
        """λ² ⟨u, v⟩"""
        return dot(u, v) * (2 / self.gap(x)) ** 2

    def transport(self, x: Array, y: Array, v: Array) -> Array:
        """Parallel transport: turn v in the plane of x and y, and rescale it by λ(x) / λ(y).

        The turn is the gyration gyr[y, −x], written in terms of the step e = y − x. The textbook
        form subtracts nearly equal numbers near the rim and is useless there in float32.
        """
        c, e = self.c, y - x

        def turn(z: Array) -> Array:
            return c * (e * dot(x, z) - x * dot(e, z))

        p = self.gap(x) - c * dot(x, e)
        q_squared = c * c * (dot(x, x) * dot(e, e) - dot(x, e) ** 2)
        turned = v + 2 * (turn(turn(v)) - p * turn(v)) / (p * p + q_squared)
        return turned * self.gap(y) / self.gap(x)

    def mobius_add(self, x: Array, y: Array) -> Array:
        """((1 − c‖x‖²) s + c‖s‖² x) / ((1 − c‖x‖²)(1 − c‖y‖²) + c‖s‖²), with s = x + y"""
        s = x + y
        spread = self.c * dot(s, s)
        return self.project((self.gap(x) * s + spread * x) / (self.gap(x) * self.gap(y) + spread))

    def exp(self, x: Array, u: Array) -> Array:
        """x ⊕ tanh(√c λ‖u‖ / 2) · u / (√c‖u‖)"""
        length = np.sqrt(self.c) * norm(u)
        return self.mobius_add(x, u * ratio(np.tanh(length / self.gap(x)), length, 0))

    def log(self, x: Array, y: Array) -> Array:
        """The direction of (−x) ⊕ y, stretched to the distance."""
        s = self.mobius_add(-x, y)
        return s * ratio(self.distance(x, y)[..., None] * self.gap(x) / 2, norm(s), at_zero=0)

    def distance(self, x: Array, y: Array) -> Array:
        """2 / √c · arsinh √(c‖x − y‖² / ((1 − c‖x‖²)(1 − c‖y‖²)))"""
        z = self.c * dot(x - y, x - y) / (self.gap(x) * self.gap(y))
        return 2 / np.sqrt(self.c) * np.arcsinh(np.sqrt(z))[..., 0]

    def mobius_matvec(self, m: Array, x: Array) -> Array:
        """exp0(M log0(x))"""
        check_matrix(m.shape, x.shape[-1])
        return self.exp0(self.log0(x) @ m.T)

    def centroid(self, x: Array, weights: Array | None = None) -> Array:
        """That of the Lorentz model, which in the ball is known as the gyromidpoint."""
        s = spatial_centroid(self.to_lorentz(x)[..., 1:], weights, 1 / self.c)
        return s / (1 + np.sqrt(1 + self.c * dot(s, s)))

    def to_lorentz(self, x: Array) -> Array:
        """The same point on `Lorentz(k=1 / c)`: ((λ − 1) / √c, λx)"""
        stretch = 2 / self.gap(x)
        return np.concatenate([(stretch - 1) / np.sqrt(self.c), stretch * x], axis=-1)

    def contains(self, x: Array) -> Array:
        """c‖x‖² < 1"""
        return self.c * dot(x, x)[..., 0] < 1

    def random(self, shape: Shape, rng: np.random.Generator) -> Array:
        """Points about one unit of distance from the centre."""
        u = rng.standard_normal(shape) / np.sqrt(4 * self.c * shape[-1])
        return self.exp(np.zeros(shape), u)

    # geoopt's margin in float32. In float64 it has ours.
    DIALECTS: ClassVar[Dialects] = {"geoopt": {"margin": 4e-3}}
