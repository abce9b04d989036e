"""What the two models of hyperbolic space share, and what a hyperbolic network is built from.

Both have the curvature −1 / R². Multiplying all coordinates by a number multiplies R by it too.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np

from refopt.arrays import Array, Shape, dot
from refopt.manifolds.manifold import Manifold


@dataclass(frozen=True)
class Hyperbolic(Manifold):
    """The base of `PoincareBall` and `Lorentz`."""

    @property
    @abstractmethod
    def curvature(self) -> float:
        """1 / R², which is the curvature without its sign."""

    @abstractmethod
    def with_curvature(self, curvature: float) -> Self:
        """The same model and bounds at another `curvature`."""

    def origin(self, shape: Shape) -> Array:
        """An array of this shape in which every point is the origin."""
        self.check_shape(tuple(shape))
        return self.project(np.zeros(shape))

    def exp0(self, u: Array) -> Array:
        """`exp` at the origin. It turns the output of an ordinary layer into points."""
        return self.exp(self.origin(u.shape), u)

    def log0(self, x: Array) -> Array:
        """`log` at the origin, which undoes `exp0`."""
        return self.log(self.origin(x.shape), x)

    @abstractmethod
    def mobius_add(self, x: Array, y: Array) -> Array:
        """x ⊕ y: where y goes when the whole space slides so that the origin goes to x."""

    @abstractmethod
    def mobius_matvec(self, m: Array, x: Array) -> Array:
        """A linear layer for points: `exp0` of the matrix m times `log0` of x."""

    @abstractmethod
    def centroid(self, x: Array, weights: Array | None = None) -> Array:
        """The weighted mean of the points along the second-to-last axis of x.

        A negative weight counts the point's mirror image in the origin. If all weights are zero,
        the result is the origin.
        """

    def hyperplane_distance(self, x: Array, p: Array, a: Array, *, signed: bool = False) -> Array:
        """From x to the hyperplane through p that is at right angles to the tangent a.

        With `signed`, it is negative on the side that a points away from.
        """
        # The law of sines, in the right triangle of p, x and the nearest point of the hyperplane.
        radius, u = self.curvature**-0.5, self.log(p, x)
        length = np.sqrt(self.inner(p, u, u))
        lengths = length * np.sqrt(self.inner(p, a, a))
        cosine = self.inner(p, u, a) / np.where(lengths == 0, 1, lengths)
        distance = radius * np.arcsinh(np.sinh(length / radius) * cosine)[..., 0]
        return distance if signed else np.abs(distance)

    def pairwise_distance(self, x: Array, y: Array) -> Array:
        """From each of n points to each of m: shapes (…, n, d) and (…, m, d) give (…, n, m)."""
        check_lists_of_points(x.shape, y.shape)
        if not x.shape[-2]:
            return self.distance(x[..., None, :], y[..., None, :, :])
        return np.stack([self.distance(x[..., [i], :], y) for i in range(x.shape[-2])], axis=-2)


def check_lists_of_points(*shapes: Shape) -> None:
    """Raise unless each shape is (…, points, d), with one d."""
    if min(map(len, shapes)) < 2 or len({shape[-1] for shape in shapes}) > 1:
        given = " and ".join(map(str, shapes))
        raise ValueError(f"expected lists of points of one length, as (…, n, d), got {given}")


def check_matrix(m: Shape, width: int) -> None:
    """Raise unless a matrix of this shape can multiply a vector of this many coordinates."""
    if len(m) != 2 or m[1] != width:
        raise ValueError(f"expected a matrix with {width} columns, got shape {m}")


def check_weights(x: Shape, weights: Shape) -> None:
    """Raise unless there is a weight for each point."""
    if weights[-1:] != x[-2:-1]:
        raise ValueError(f"points of shape {x} need weights of shape (…, {x[-2]}), got {weights}")


def spatial_centroid(s: Array, weights: Array | None, k: Array | float) -> Array:
    """In the Lorentz model, the weighted sum z scaled back to ⟨z, z⟩ = −k (Law et al., 2019).

    Points and result are spatial coordinates. −⟨z, z⟩ is (z₀ − ‖z‖)(z₀ + ‖z‖), and the first
    factor is summed point by point, since it would cancel if it were formed from z.
    """
    check_lists_of_points(s.shape)
    weights = np.ones(s.shape[-2]) if weights is None else weights
    check_weights(s.shape, weights.shape)
    w, s = np.abs(weights)[..., None], s * np.where(weights < 0, -1, 1)[..., None]
    time, z = np.sqrt(k + dot(s, s)), np.sum(w * s, axis=-2, keepdims=True)
    direction = z / np.sqrt(np.where(dot(z, z) == 0, 1, dot(z, z)))
    along = dot(s, direction)
    aside = s - along * direction
    lag = np.where(along > 0, (k + dot(aside, aside)) / (time + np.abs(along)), time - along)
    square = np.sum(w * lag, axis=-2) * np.sum(w * (time + along), axis=-2)
    return z[..., 0, :] * np.sqrt(k / np.where(square == 0, 1, square))
