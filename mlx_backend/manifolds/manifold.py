"""What every manifold offers. `refopt.Manifold` says what each map means."""

from typing import Any, ClassVar, Self

import mlx.core as mx

import refopt
from mlx_backend.kernels.sums import total
from mlx_backend.kernels.workarounds import refuse_traced
from mlx_backend.manifolds.vectors import per_point
from refopt.arrays import Shape


class Manifold:
    """A manifold's maps on MLX arrays. The arguments are those of its counterpart in `refopt`.

    `distance`, `exp` and `log` are differentiable, also where two points coincide.

    Attributes:
        spec: That counterpart, which holds the settings.
    """

    SPEC: ClassVar[type[refopt.Manifold]]
    spec: Any

    def __init__(self, *args: Any, **settings: Any) -> None:
        self._check_constant(*args, *settings.values())
        self.spec = self.SPEC(*args, **settings)

    @classmethod
    def _check_constant(cls, *settings: Any) -> None:
        for value in settings:
            refuse_traced(f"a setting of {cls.__name__}", value)

    @classmethod
    def like(cls, dialect: str, /, *args: Any, **settings: Any) -> Self:
        """The manifold with a library's retraction and margin."""
        cls._check_constant(*args, *settings.values())
        return cls(**cls.SPEC.like(dialect, *args, **settings).settings())

    def __repr__(self) -> str:
        return repr(self.spec)

    def project(self, x: mx.array) -> mx.array:
        """The point of the manifold that stands for any array x."""
        raise NotImplementedError

    def project_tangent(self, x: mx.array, u: mx.array) -> mx.array:
        """The part of any vector u that is tangent at x."""
        raise NotImplementedError

    def riemannian_gradient(self, x: mx.array, g: mx.array) -> mx.array:
        """The tangent r with inner(x, r, u) = g · u for every tangent u."""
        return self.project_tangent(x, g)

    def inner(self, x: mx.array, u: mx.array, v: mx.array) -> mx.array:
        """The inner product at x. The point's axes are kept, with length 1."""
        return total(u * v, tuple(range(-self.spec.POINT_AXES, 0)))

    def retract(self, x: mx.array, u: mx.array) -> mx.array:
        """A cheap stand-in for `exp` that agrees with it to first order."""
        return self.project(x + u)

    def transport(self, x: mx.array, y: mx.array, v: mx.array) -> mx.array:
        """The tangent v at x, carried to y."""
        return self.project_tangent(y, v)

    def exp(self, x: mx.array, u: mx.array) -> mx.array:
        """Where the geodesic from x with velocity u is after unit time."""
        raise NotImplementedError

    def log(self, x: mx.array, y: mx.array) -> mx.array:
        """The shortest u with exp(x, u) = y."""
        raise NotImplementedError

    def distance(self, x: mx.array, y: mx.array) -> mx.array:
        """The length of the shortest path, one number per pair of points."""
        raise NotImplementedError

    def contains(self, x: mx.array) -> mx.array:
        """For each point, whether it lies on the manifold."""
        raise NotImplementedError

    def random(self, shape: Shape, key: mx.array | None = None) -> mx.array:
        """Random points in an array of this shape."""
        return self.project(mx.random.normal(shape, key=key))

    def stabilize(self, x: mx.array, v: mx.array) -> tuple[mx.array, mx.array]:
        """A point and a tangent that have drifted, put back."""
        x = self.project(x)
        return x, self.project_tangent(x, v)

    def gradient_and_square(self, x: mx.array, g: mx.array) -> tuple[mx.array, mx.array]:
        """The Riemannian gradient r as `move` and `transport` need it, and inner(x, r, r)."""
        r = self.riemannian_gradient(x, g)
        return r, self.inner(x, r, r)

    def move(self, x: mx.array, v: mx.array, scale: mx.array) -> tuple[mx.array, mx.array]:
        """The retraction of scale · v, with one scale per point, and v carried there."""
        y = self.retract(x, per_point(scale) * v)
        return y, self.transport(x, y, v)

    def follow(self, x: mx.array, g: mx.array, scale: mx.array) -> mx.array:
        """Where `move` goes along the Riemannian gradient for g, which need not be formed."""
        return self.move(x, self.gradient_and_square(x, g)[0], scale)[0]


def counterpart(spec: refopt.Manifold) -> Manifold:
    """The backend's manifold with the settings of this one."""
    kind = next(kind for kind in Manifold.__subclasses__() if kind.SPEC is type(spec))
    return kind(**spec.settings())


def spec_of(value: Any) -> Any:
    """The settings of a backend manifold. Any other value is returned as it is."""
    return value.spec if isinstance(value, Manifold) else value
