"""The Lorentz model: hyperbolic space as one sheet of a hyperboloid.

Points have ⟨x, x⟩ = −k in the product ⟨a, b⟩ = −a₀b₀ + a₁b₁ + … . Far from the origin that sum
subtracts huge, nearly equal numbers, so no map below forms it. The spatial coordinates (all but
the first) are the truth, and they are split into a radial and an angular part.

Nickel and Kiela (2018), "Learning Continuous Hierarchies in the Lorentz Model of Hyperbolic
Geometry".
"""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np

from refopt.arrays import Array, Shape, dot, norm, ratio
from refopt.manifolds.hyperbolic import Hyperbolic, check_matrix, spatial_centroid
from refopt.validation import Positive, Range


@dataclass(frozen=True)
class Lorentz(Hyperbolic):
    """The upper sheet of ⟨x, x⟩ = −k along the last axis. The retraction is `exp`.

    Args:
        k: The curvature is −1 / k.
        max_radius: Points stay within √k times this distance of the origin, and steps within
            twice that. Beyond 13, rounding a point to float32 moves it by over 1% of a unit.

    >>> x, y = (np.array([np.cosh(r), np.sinh(r), 0]) for r in (8.0, 8.1))
    >>> Lorentz().distance(x, y).round(9)
    np.float64(0.1)
    """

    k: Positive = 1.0
    max_radius: Annotated[float, Range(0, 15, open=True)] = 12.0

    @property
    def curvature(self) -> float:
        """1 / k"""
        return 1 / self.k

    def with_curvature(self, curvature: float) -> Self:
        """The sheet with k = 1 / curvature."""
        return replace(self, k=1 / curvature)

    def time(self, x: Array) -> Array:
        """The first coordinate that the spatial ones imply."""
        return np.sqrt(self.k + dot(x[..., 1:], x[..., 1:]))

    def tangent(self, x: Array, spatial: Array) -> Array:
        """The tangent at x with these spatial coordinates."""
        return np.concatenate([dot(x[..., 1:], spatial) / self.time(x), spatial], axis=-1)

    def project(self, x: Array) -> Array:
        """Shorten the spatial part to `max_radius` if need be, and recompute the time."""
        limit = np.sqrt(self.k) * np.sinh(self.max_radius)
        x = x * (limit / np.maximum(norm(x[..., 1:]), limit))
        return np.concatenate([self.time(x), x[..., 1:]], axis=-1)

    def project_tangent(self, x: Array, u: Array) -> Array:
        """u + ⟨x, u⟩ x / k"""
        product = dot(x[..., 1:], u[..., 1:]) - self.time(x) * u[..., :1]
        return self.tangent(x, u[..., 1:] + product * x[..., 1:] / self.k)

    def riemannian_gradient(self, x: Array, g: Array) -> Array:
        """The tangent part of g with its first coordinate negated."""
        return self.project_tangent(x, np.concatenate([-g[..., :1], g[..., 1:]], axis=-1))

    def inner(self, x: Array, u: Array, v: Array) -> Array:
        """The angular parts count in full, and the radial parts times k / x₀²."""
        n, u, v = _direction(x[..., 1:]), u[..., 1:], v[..., 1:]
        radial = dot(n, u) * dot(n, v) * self.k / self.time(x) ** 2
        return radial + dot(u - dot(n, u) * n, v - dot(n, v) * n)

    def decay_gradient(self, x: Array) -> Array:
        """That of half the squared distance from the origin. That of ‖x‖² grows exponentially."""
        distance = np.sqrt(self.k) * np.arcsinh(norm(x[..., 1:]) / np.sqrt(self.k))
        return _after_zero(_direction(x[..., 1:]) * distance * np.sqrt(self.k) / self.time(x))

    def chord(self, x: Array, y: Array) -> Array:
        """⟨y − x, y − x⟩, from the difference of the radii and that of the directions."""
        s, t = x[..., 1:], y[..., 1:]
        sinh = ratio(dot(t - s, t + s), norm(t) * self.time(x) + norm(s) * self.time(y), 0)
        turn = _direction(t) - _direction(s)
        radial = 2 * self.k * sinh * sinh / (1 + np.sqrt(1 + sinh * sinh))
        return radial + norm(s) * norm(t) * dot(turn, turn)

    def toward(self, x: Array, y: Array) -> Array:
        """The part of y that is tangent at x."""
        return self.tangent(x, (y - x - self.chord(x, y) / (2 * self.k) * x)[..., 1:])

    def retract(self, x: Array, u: Array) -> Array:
        """The exponential map."""
        return self.exp(x, u)

    def transport(self, x: Array, y: Array, v: Array) -> Array:
        """Parallel transport: v + ⟨y, v⟩ (x + y) / (k − ⟨x, y⟩)"""
        share = self.inner(x, self.toward(x, y), v) / (2 * self.k + self.chord(x, y) / 2)
        return self.tangent(y, (v + share * (x + y))[..., 1:])

    def exp(self, x: Array, u: Array) -> Array:
        """x cosh θ + u sinh θ / θ, with θ = ‖u‖ / √k"""
        length = np.sqrt(self.inner(x, u, u) / self.k)
        angle = np.minimum(length, 2 * self.max_radius)
        return self.project(x * np.cosh(angle) + u * ratio(np.sinh(angle), length, at_zero=1))

    def log(self, x: Array, y: Array) -> Array:
        """The tangent part of y times θ / sinh θ, with θ = distance / √k"""
        angle = self.distance(x, y)[..., None] / np.sqrt(self.k)
        return self.toward(x, y) * ratio(angle, np.sinh(angle), at_zero=1)

    def distance(self, x: Array, y: Array) -> Array:
        """2 √k · arsinh √(chord / 4k)"""
        return 2 * np.sqrt(self.k) * np.arcsinh(np.sqrt(self.chord(x, y) / (4 * self.k)))[..., 0]

    def mobius_add(self, x: Array, y: Array) -> Array:
        """The Lorentz boost that takes the origin to x, applied to y."""
        s, t, x0, radius = x[..., 1:], y[..., 1:], self.time(x), np.sqrt(self.k)
        rise = dot(t - s, t + s) / (self.time(y) + x0)  # y₀ − x₀
        share = (radius * rise + self.chord(-x, y) / 2) / (radius * (radius + x0))
        return self.project(_after_zero(s + t + share * s))

    def mobius_matvec(self, m: Array, x: Array) -> Array:
        """exp0(M log0(x)), where M reads and gives only spatial coordinates."""
        check_matrix(m.shape, x.shape[-1] - 1)
        return self.exp0(_after_zero(self.log0(x)[..., 1:] @ m.T))

    def centroid(self, x: Array, weights: Array | None = None) -> Array:
        """The weighted sum, scaled back onto the sheet."""
        return self.project(_after_zero(spatial_centroid(x[..., 1:], weights, self.k)))

    def to_ball(self, x: Array) -> Array:
        """The same point in `PoincareBall(c=1 / k)`: the spatial part times √k / (√k + x₀)"""
        return x[..., 1:] * np.sqrt(self.k) / (np.sqrt(self.k) + self.time(x))

    def contains(self, x: Array) -> Array:
        """x₀ is what the spatial coordinates imply, and x is within `max_radius`."""
        limit = np.sqrt(self.k) * np.cosh(self.max_radius) * (1 + self.SLACK)
        return (np.abs(x[..., :1] / self.time(x) - 1)[..., 0] <= self.SLACK) & (x[..., 0] <= limit)

    def random(self, shape: Shape, rng: np.random.Generator) -> Array:
        """Points about one unit of distance from the origin."""
        return self.project(rng.standard_normal(shape) * np.sqrt(self.k / shape[-1]))

    def stabilize(self, x: Array, v: Array) -> tuple[Array, Array]:
        """Recompute both first coordinates. `project_tangent` would magnify rounding by x₀²."""
        x = self.project(x)
        return x, self.tangent(x, v[..., 1:])

    def check_shape(self, shape: Shape) -> None:
        """A point needs a time and at least one spatial coordinate."""
        if not shape or shape[-1] < 2:
            raise ValueError(f"Lorentz needs a last axis of length 2 or more, got shape {shape}")


def _direction(s: Array) -> Array:
    return ratio(s, norm(s), at_zero=0)


def _after_zero(s: Array) -> Array:
    return np.concatenate([np.zeros((*s.shape[:-1], 1)), s], axis=-1)
