"""What every manifold offers."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from refopt.arrays import Array, Shape, ratio
from refopt.configuration import Configuration

MAPS = {"project", "project_tangent", "riemannian_gradient", "inner", "retract", "transport"}
MAPS |= {"exp", "log", "distance", "contains", "stabilize"}
MAPS |= {"squared_lengths", "bounded_gradient", "decay_gradient"}
MAPS |= {"exp0", "log0", "mobius_add", "mobius_matvec", "centroid", "to_lorentz", "to_ball"}
MAPS |= {"hyperplane_distance", "pairwise_distance"}

# A step squares a point's gradient and multiplies it by the metric, and float32 must hold that.
LARGEST_GRADIENT = 2.0**36


@dataclass(frozen=True)
class Manifold(Configuration, ABC):
    """A space of points x and y, with tangent vectors u and v. All maps compute in float64.

    A point takes the last `POINT_AXES` axes of an array. Leading axes are batch axes.
    """

    POINT_AXES: ClassVar[int] = 1
    # How far from the manifold `contains` lets a point be: float32's rounding, with room.
    SLACK: ClassVar[float] = 1e-4

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in MAPS & vars(cls).keys():
            setattr(cls, name, _in_float64(vars(cls)[name]))

    @property
    def is_code(self) -> bool:
        """Whether some of its maps are a user's code for the backend, which no record can hold."""
        return False

    @abstractmethod
    def project(self, x: Array) -> Array:
        """The point of the manifold that stands for any array x."""

    @abstractmethod
    def project_tangent(self, x: Array, u: Array) -> Array:
        """The part of any vector u that is tangent at x."""

    def riemannian_gradient(self, x: Array, g: Array) -> Array:
        """The tangent r with inner(x, r, u) = g · u for every tangent u."""
        return self.project_tangent(x, g)

    def inner(self, x: Array, u: Array, v: Array) -> Array:
        """The inner product at x. The point's axes are kept, with length 1."""
        return np.sum(u * v, axis=tuple(range(-self.POINT_AXES, 0)), keepdims=True)

    def squared_lengths(self, x: Array, u: Array) -> Array:
        """What an adaptive rule averages in place of u². It is inner(x, u, u) by default."""
        return self.inner(x, u, u)

    def bounded_gradient(self, x: Array, g: Array) -> Array:
        """g, scaled down at each point where the sum of its magnitudes is over LARGEST_GRADIENT."""
        size = np.sum(np.abs(g), axis=tuple(range(-self.POINT_AXES, 0)), keepdims=True)
        return np.where(size > LARGEST_GRADIENT, g * ratio(LARGEST_GRADIENT, size, 1), g)

    def decay_gradient(self, x: Array) -> Array:
        """The gradient of what weight decay lowers, which is ‖x‖² / 2 unless said otherwise."""
        return x

    def retract(self, x: Array, u: Array) -> Array:
        """A cheap stand-in for `exp` that agrees with it to first order."""
        return self.project(x + u)

    def transport(self, x: Array, y: Array, v: Array) -> Array:
        """The tangent v at x, carried to y."""
        return self.project_tangent(y, v)

    @abstractmethod
    def exp(self, x: Array, u: Array) -> Array:
        """Where the geodesic from x with velocity u is after unit time."""

    @abstractmethod
    def log(self, x: Array, y: Array) -> Array:
        """The shortest u with exp(x, u) = y."""

    @abstractmethod
    def distance(self, x: Array, y: Array) -> Array:
        """The length of the shortest path, one number per pair of points."""

    @abstractmethod
    def contains(self, x: Array) -> Array:
        """For each point, whether it lies on the manifold."""

    def random(self, shape: Shape, rng: np.random.Generator) -> Array:
        """Random points in an array of this shape."""
        return self.project(rng.standard_normal(shape))

    def stabilize(self, x: Array, v: Array) -> tuple[Array, Array]:
        """A point and a tangent that have drifted, put back."""
        x = self.project(x)
        return x, self.project_tangent(x, v)

    def moment_shape(self, shape: Shape) -> Shape:
        """The shape of `squared_lengths` for an array of this shape."""
        return shape[: len(shape) - self.POINT_AXES] + (1,) * self.POINT_AXES

    def check_shape(self, shape: Shape) -> None:
        """Raise unless an array of this shape can hold points."""
        if len(shape) < self.POINT_AXES or 0 in shape[len(shape) - self.POINT_AXES :]:
            raise ValueError(f"shape {shape} holds no points of {type(self).__name__}")

    def refuse_outside(self, count: int) -> None:
        """Raise if `count` starting points are off the manifold."""
        if count and self.POINT_AXES:
            raise ValueError(
                f"{count} starting point(s) are not on {type(self).__name__}; "
                "manifold.project(x) puts them there"
            )


def _in_float64(method: Callable[..., Array]) -> Callable[..., Array]:
    @functools.wraps(method)
    def widened(manifold: Manifold, *arrays: Any, **named: Any) -> Array:
        return method(manifold, *map(_widen, arrays), **{k: _widen(a) for k, a in named.items()})

    return widened


def _widen(value: Any) -> Any:
    return value if isinstance(value, bool | None) else np.asanyarray(value, np.float64)
