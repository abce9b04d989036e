"""What the Riemannian rules share: a manifold, and the checks that come with it."""

from dataclasses import dataclass

from refopt.arrays import Array, Shape
from refopt.manifolds import Euclidean, Manifold
from refopt.rule import Rule, S
from refopt.validation import NonNegative, PositiveCount


@dataclass(frozen=True, kw_only=True)
class RiemannianRule(Rule[S]):
    """A rule whose parameter is a batch of points on a manifold.

    Args:
        manifold: Where the points lie. Leading axes are batch axes.
        weight_decay: Adds weight_decay · x to the gradient.
        stabilize: Every so many steps, project the point and the momentum back, against drift.
    """

    manifold: Manifold = Euclidean()
    weight_decay: NonNegative = 0.0
    stabilize: PositiveCount | None = None

    @property
    def coupled_axes(self) -> int:
        """The axes of one point."""
        return self.manifold.POINT_AXES

    def point_shape(self, shape: Shape) -> Shape:
        """The shape of an array with one number per point, such as a second moment."""
        return shape[: len(shape) - self.coupled_axes] + (1,) * self.coupled_axes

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
