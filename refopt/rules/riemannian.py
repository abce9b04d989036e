"""What the Riemannian rules share: a manifold, and the checks that come with it."""

from dataclasses import dataclass

from refopt.arrays import Array, Shape
from refopt.manifolds import Euclidean, LearnedCurvature, Manifold
from refopt.rule import Rule, S
from refopt.validation import NonNegative, PositiveCount


@dataclass(frozen=True, kw_only=True)
class RiemannianRule(Rule[S]):
    """A rule whose parameter is a batch of points on a manifold.

    Args:
        manifold: Where the points lie. Leading axes are batch axes.
        weight_decay: Adds weight_decay times the manifold's `decay_gradient` to the gradient. That
            is x, except on Lorentz and SPD.
        plain_decay: Use x there too, although it throws a far point outward.
        stabilize: Every so many steps, project the point and the momentum back, against drift.
    """

    manifold: Manifold = Euclidean()
    weight_decay: NonNegative = 0.0
    stabilize: PositiveCount | None = None
    plain_decay: bool = False

    @property
    def coupled_axes(self) -> int:
        """The axes of one point."""
        return self.manifold.POINT_AXES

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ema is not None and isinstance(self.manifold, LearnedCurvature):
            raise ValueError("ema cannot average points whose curvature changes from step to step")

    def projected(self, x: Array) -> Array:
        """The manifold's projection."""
        return self.manifold.project(x)

    def tangent_gradient(self, x: Array, g: Array) -> Array:
        """riemannian_gradient(x, g + weight_decay · decay_gradient(x)), for a g that is bounded."""
        manifold = self.manifold
        decay = x if self.plain_decay else manifold.decay_gradient(x)
        g = manifold.bounded_gradient(x, g) + self.weight_decay * decay
        return manifold.riemannian_gradient(x, g)

    def check_parameter(self, shape: Shape, dtype: str) -> None:
        """Raise unless such a parameter can hold points of the manifold."""
        self.manifold.check_shape(shape)
        if self.coupled_axes and dtype in ("bfloat16", "float16"):
            name = type(self.manifold).__name__
            raise TypeError(f"{dtype} is too coarse for points on {name}: use float32")

    def check_start(self, x: Array) -> None:
        """Raise if a point is off the manifold."""
        if self.coupled_axes:
            self.manifold.refuse_outside(int((~self.manifold.contains(x)).sum()))
