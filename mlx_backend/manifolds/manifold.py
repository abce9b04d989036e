"""What every manifold offers. `refopt.Manifold` says what each map means."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import mlx.core as mx

import refopt
from mlx_backend.kernels.dtypes import widened
from mlx_backend.kernels.sums import total
from mlx_backend.kernels.workarounds import refuse_traced
from mlx_backend.manifolds.vectors import bounded, per_point
from refopt.arrays import Shape
from refopt.manifolds.manifold import MAPS

# What a step calls. A manifold may have faster forms of these than the maps give.
SHORTCUTS = ("gradient_and_square", "move", "follow")
# For each manifold of the reference, the first class that named it as its SPEC.
IMPLEMENTATIONS: dict[type, type["Manifold"]] = {}


class Manifold:
    """A manifold's maps on MLX arrays. The arguments are those of its counterpart in `refopt`.

    The maps are differentiable, also where two points coincide. They compute in float32 and return
    that, even for 16-bit arguments. An optimizer calls the maps that a subclass overrides.

    Attributes:
        SPEC: The class of the counterpart. A manifold of your own need not have one.
        POINT_AXES: How many of an array's last axes one point takes.
        spec: The counterpart, which holds the settings.
    """

    SPEC: ClassVar[type[refopt.Manifold]]
    POINT_AXES: ClassVar[int] = 1
    spec: Any = None

    def __init__(self, *args: Any, **settings: Any) -> None:
        for value in (*args, *settings.values()):
            refuse_traced(f"a setting of {type(self).__name__}", value)
        if args or settings or hasattr(self, "SPEC"):
            vars(self)["spec"] = self.SPEC(*args, **settings)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "SPEC" in vars(cls):
            cls.POINT_AXES = cls.SPEC.POINT_AXES
            IMPLEMENTATIONS.setdefault(cls.SPEC, cls)
        for name in MAPS & vars(cls).keys():
            setattr(cls, name, _in_float32(vars(cls)[name]))
        # A shortcut knows nothing of the maps that a later class has overridden.
        for name in SHORTCUTS:
            latest = next(kind for kind in cls.__mro__ if {name, *MAPS} & vars(kind).keys())
            if name not in vars(latest):
                setattr(cls, name, vars(Manifold)[name])

    @classmethod
    def like(cls, dialect: str, /, *args: Any, **settings: Any) -> Self:
        """The manifold with a library's retraction and margin. What you pass overrides them."""
        given = dict(zip(cls.SPEC.__match_args__, args, strict=False)) | settings
        row = cls.SPEC.like(dialect).non_defaults()
        return cls(*args, **{name: row[name] for name in row.keys() - given.keys()}, **settings)

    def __repr__(self) -> str:
        names = self.spec.settings() if self.spec else ()
        return f"{type(self).__name__}({', '.join(f'{k}={getattr(self, k)!r}' for k in names)})"

    def __getattr__(self, name: str) -> Any:
        if self.spec is None or name not in self.spec.settings():
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.spec, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (*MAPS, *SHORTCUTS, "spec") or (self.spec and name in self.spec.settings()):
            raise AttributeError(f"a manifold's {name} is fixed: make another one, or a subclass")
        super().__setattr__(name, value)

    def check_constant(self) -> None:
        """Raise if `spec` does not have the settings for good, as an optimizer needs it to."""

    def check_shape(self, shape: Shape) -> None:
        """Raise unless an array of this shape can hold points."""
        if self.spec:
            self.spec.check_shape(shape)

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
        return total(u * v, tuple(range(-self.POINT_AXES, 0)))

    def bounded_gradient(self, x: mx.array, g: mx.array) -> mx.array:
        """g, scaled down at each point where it is too large for a step in float32."""
        return bounded(g, self.POINT_AXES) if self.POINT_AXES else g

    def decay_gradient(self, x: mx.array) -> mx.array:
        """The gradient of what weight decay lowers."""
        return x

    def squared_lengths(self, x: mx.array, u: mx.array) -> mx.array:
        """What an adaptive rule averages in place of u²."""
        return self.inner(x, u, u)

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
        return r, self.squared_lengths(x, r)

    def move(self, x: mx.array, v: mx.array, scale: mx.array) -> tuple[mx.array, mx.array]:
        """The retraction of scale · v, with one scale per point, and v carried there."""
        y = self.retract(x, per_point(scale) * v)
        return y, self.transport(x, y, v)

    def follow(self, x: mx.array, g: mx.array, scale: mx.array) -> mx.array:
        """Where `move` goes along the Riemannian gradient for g, which need not be formed."""
        return self.move(x, self.gradient_and_square(x, g)[0], scale)[0]


def _in_float32(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def widening(manifold: Manifold, *arrays: Any, **named: Any) -> Any:
        return method(manifold, *map(_widen, arrays), **{k: _widen(a) for k, a in named.items()})

    return widening


def _widen(value: Any) -> Any:
    return widened(value) if isinstance(value, mx.array) else value


for _name in MAPS & vars(Manifold).keys():
    setattr(Manifold, _name, _in_float32(vars(Manifold)[_name]))
