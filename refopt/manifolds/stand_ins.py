"""What an optimizer's settings hold in place of a manifold whose maps they cannot fix."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refopt.arrays import Array, Shape
from refopt.manifolds.hyperbolic import Hyperbolic
from refopt.manifolds.manifold import Manifold
from refopt.trees import last_key
from refopt.validation import Count


@dataclass(frozen=True)
class StandIn(Manifold):
    """It knows the shapes of points, and raises if a map is called."""

    def why_no_maps(self) -> str:
        """The text of that error."""
        raise NotImplementedError

    def _refuse(self, *arrays: Any) -> Any:
        raise TypeError(self.why_no_maps())

    project = project_tangent = inner = exp = log = distance = contains = _refuse  # type: ignore[assignment]


@dataclass(frozen=True)
class CustomManifold(StandIn):
    """A manifold whose maps a user has written for the backend. A record holds only its name.

    Args:
        name: That of its class.
        base: The manifold of the reference that it is derived from, if any.
        point_axes: How many axes one point takes.
        maps: The user's object.
    """

    name: str
    base: Manifold | None = None
    point_axes: Count = 1
    maps: Any = field(default=None, repr=False)

    is_code = True

    @property
    def POINT_AXES(self) -> int:  # type: ignore[override]
        """See `point_axes`."""
        return self.point_axes

    def why_no_maps(self) -> str:
        """Only the backend can run them."""
        return f"the maps of {self.name} are a user's MLX code, which the reference cannot run"

    def recorded_fields(self) -> dict[str, Any]:
        """All but the code."""
        return {name: value for name, value in self.settings().items() if name != "maps"}

    def moment_shape(self, shape: Shape) -> Shape:
        """As for the base."""
        return self.base.moment_shape(shape) if self.base else super().moment_shape(shape)

    def check_shape(self, shape: Shape) -> None:
        """As for the base, and as the user's class asks."""
        super().check_shape(shape)
        if self.base:
            self.base.check_shape(shape)
        if self.maps is not None:
            self.maps.check_shape(shape)


@dataclass(frozen=True)
class LearnedCurvature(StandIn):
    """Hyperbolic space whose curvature is −exp(ρ), where ρ is a parameter beside the points.

    An `Optimizer` steps the points at the present curvature, and ρ as an ordinary number. Then the
    points grow or shrink with the space, so that each keeps its place in it. The gradient of ρ is
    completed by what that scaling does to the loss.

        g_ρ ← g_ρ − ½ Σ g · x                       summed over all points
        x′ and ρ′ are what the rules make of x and ρ
        x′ ← project(x′ · exp((ρ − ρ′) / 2))        at the new curvature

    Args:
        manifold: A ball or a Lorentz model. It has the bounds, and the curvature to start from.
        name: The last key in the path of ρ. No other parameter may have it.
    """

    manifold: Manifold
    name: str = "log_curvature"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.hyperbolic, Hyperbolic):
            raise TypeError(f"only PoincareBall and Lorentz can learn a curvature: {self.manifold}")
        if not self.name.isidentifier():
            raise ValueError(f"the name of a curvature must be an identifier, got {self.name!r}")

    @property
    def hyperbolic(self) -> Any:
        """The manifold, or the one that it is derived from."""
        return self.manifold.base if isinstance(self.manifold, CustomManifold) else self.manifold

    @property
    def is_code(self) -> bool:
        """Whether the manifold is."""
        return self.manifold.is_code

    def why_no_maps(self) -> str:
        """They depend on ρ."""
        return f"the curvature is the parameter {self.name!r}: use an Optimizer, or `at`"

    def start(self) -> Array:
        """The first value of ρ."""
        return np.asarray(np.log(self.hyperbolic.curvature))

    def at(self, log_curvature: Array) -> Manifold:
        """The manifold for this value of ρ."""
        if isinstance(self.manifold, CustomManifold):
            return self.manifold
        return self.hyperbolic.with_curvature(np.exp(np.asanyarray(log_curvature, np.float64)))

    def path_among(self, paths: Iterable[str]) -> str:
        """The path of ρ."""
        found = [path for path in paths if last_key(path) == self.name]
        if not found:
            raise ValueError(
                f"no parameter is named {self.name!r}. A LearnedCurvature must be part of the "
                "model, and go to the same optimizer as its points"
            )
        if len(found) > 1:
            raise ValueError(f"{found} could all be the curvature: give each another `name`")
        return found[0]

    def gradient_through(self, x: Array, g: Array) -> Array:
        """What these points add to the gradient of ρ."""
        return -np.sum(g * x.astype(np.float64)) / 2

    def rescaled(self, x: Array, before: Array, after: Array) -> Array:
        """The points, once ρ has changed."""
        if after == before:
            return x
        factor = np.exp((before.astype(np.float64) - after.astype(np.float64)) / 2)
        return self.at(after).project(x.astype(np.float64) * factor).astype(x.dtype)

    def check_shape(self, shape: Shape) -> None:
        """As for the manifold."""
        self.manifold.check_shape(shape)


def check_log_curvature(path: str, shape: Shape, dtype: str) -> None:
    """Raise unless such a parameter can be ρ."""
    if shape or dtype not in ("float32", "float64"):
        raise TypeError(
            f"the curvature {path!r} must be a float32 scalar, got {dtype} of shape {shape}"
        )


def refuse_frozen_points(curvature: str, points: Iterable[str], stepping: Iterable[str]) -> None:
    """Raise if a curvature is to change beneath points that are to stay as they are."""
    given = set(stepping)
    if curvature in given and (frozen := [path for path in points if path not in given]):
        raise ValueError(
            f"{frozen[0]!r} has no gradient, but its points must move when {curvature!r} does. "
            "Train both, or freeze both"
        )
