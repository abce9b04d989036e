"""What the ball and the Lorentz model share. `refopt.manifolds.hyperbolic` says what each means."""

import copy
import math
from typing import Any, ClassVar, Self

import mlx.core as mx

from mlx_backend.kernels.norms import root
from mlx_backend.kernels.sums import total
from mlx_backend.kernels.workarounds import try_async_eval
from mlx_backend.manifolds.manifold import Manifold
from mlx_backend.manifolds.matrices import product, transposed
from mlx_backend.manifolds.pairwise import squared_distances
from mlx_backend.manifolds.vectors import dot, ratio
from refopt.arrays import Shape
from refopt.manifolds.hyperbolic import check_lists_of_points, check_matrix, check_weights

Size = float | mx.array


class Hyperbolic(Manifold):
    """The first argument sets the curvature. If it is an array, every map has a gradient for it.

    To have an optimizer follow a curvature that is trained, use `LearnedCurvature`.
    """

    # The name of that argument.
    SIZE: ClassVar[str]

    def __init__(self, size: Size, **bounds: Any) -> None:
        is_traced = isinstance(size, mx.array) and not try_async_eval([size])
        if isinstance(size, mx.array) and size.size != 1:
            raise TypeError(f"{self.SIZE} must be one number, got an array of shape {size.shape}")
        size = size.astype(mx.float32).reshape(()) if isinstance(size, mx.array) else size
        super().__init__(**bounds, **{} if is_traced else {self.SIZE: size})
        vars(self)[self.SIZE] = (
            size if isinstance(size, mx.array) else self.spec.settings()[self.SIZE]
        )

    def with_curvature(self, curvature: Size) -> Self:
        """The same model and bounds, at the curvature −`curvature`."""
        twin = copy.copy(self)
        if not isinstance(curvature, mx.array):
            vars(twin)["spec"] = self.spec.with_curvature(curvature)
        vars(twin)[self.SIZE] = self._size_for(curvature)
        return twin

    @staticmethod
    def _size_for(curvature: Size) -> Size:
        raise NotImplementedError

    def check_constant(self) -> None:
        if isinstance(vars(self)[self.SIZE], mx.array):
            raise TypeError(
                f"an optimizer cannot follow an array as {type(self).__name__}'s {self.SIZE}. "
                "Give it a Python number, or train the curvature with LearnedCurvature"
            )

    @property
    def _radius(self) -> mx.array:
        raise NotImplementedError

    def _in_unit_ball(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """The point's coordinates b in the ball of radius 1, and 1 − ‖b‖²."""
        raise NotImplementedError

    def origin(self, shape: Shape) -> mx.array:
        """An array of this shape in which every point is the origin."""
        self.check_shape(tuple(shape))
        return self.project(mx.zeros(shape))

    def exp0(self, u: mx.array) -> mx.array:
        """`exp` at the origin. It turns the output of an ordinary layer into points."""
        raise NotImplementedError

    def log0(self, x: mx.array) -> mx.array:
        """`log` at the origin, which undoes `exp0`."""
        raise NotImplementedError

    def mobius_add(self, x: mx.array, y: mx.array) -> mx.array:
        """x ⊕ y: where y goes when the whole space slides so that the origin goes to x."""
        raise NotImplementedError

    def mobius_matvec(self, m: mx.array, x: mx.array) -> mx.array:
        """A linear layer for points: `exp0` of the matrix m times `log0` of x."""
        raise NotImplementedError

    def centroid(self, x: mx.array, weights: mx.array | None = None) -> mx.array:
        """The weighted mean of the points along the second-to-last axis of x."""
        raise NotImplementedError

    def _sinh_to_hyperplane(self, x: mx.array, p: mx.array, a: mx.array) -> mx.array:
        """The sinh of the signed distance, measured in units of the radius."""
        raise NotImplementedError

    def hyperplane_distance(
        self, x: mx.array, p: mx.array, a: mx.array, *, signed: bool = False
    ) -> mx.array:
        """From x to the hyperplane through p that is at right angles to the tangent a."""
        distance = self._radius * mx.arcsinh(self._sinh_to_hyperplane(x, p, a)).squeeze(-1)
        return distance if signed else mx.abs(distance)

    def pairwise_distance(self, x: mx.array, y: mx.array) -> mx.array:
        """From each of n points to each of m: shapes (…, n, d) and (…, m, d) give (…, n, m)."""
        check_lists_of_points(x.shape, y.shape)
        (x, x_gap), (y, y_gap) = self._in_unit_ball(x), self._in_unit_ball(y)
        sinh = root(squared_distances(x, y)) * mx.rsqrt(x_gap) * transposed(mx.rsqrt(y_gap))
        return 2 * self._radius * mx.arcsinh(sinh)


def square_root(size: Size) -> Size:
    """Of a Python number it is a Python number, which a step need not compute."""
    return mx.sqrt(size) if isinstance(size, mx.array) else math.sqrt(size)


def multiplied(m: mx.array, u: mx.array) -> mx.array:
    """The matrix times each vector."""
    check_matrix(m.shape, u.shape[-1])
    return product(u[..., None, :], m.T).squeeze(-2)


def spatial_centroid(s: mx.array, weights: mx.array | None, k: mx.array) -> mx.array:
    """The centroid in the Lorentz model. Points and result are spatial coordinates."""
    check_lists_of_points(s.shape)
    weights = mx.ones(s.shape[-2]) if weights is None else weights
    check_weights(s.shape, weights.shape)
    sign = mx.where(weights < 0, -1, 1)[..., None]
    w = sign * weights[..., None]
    # The result does not depend on the weights' scale, and its square might overflow.
    w, s = ratio(w, mx.stop_gradient(total(w, (-2,))), 0), sign * s
    time = mx.sqrt(k + dot(s, s))
    z, z0 = total(w * s, (-2,)), total(w * time, (-2,))
    # Nothing cancels where z is short, and there its direction has no useful gradient.
    is_long = 4 * dot(z, z) > z0 * z0
    direction = z * mx.rsqrt(mx.where(is_long, dot(z, z), 1))
    along = dot(s, direction)
    aside = s - along * direction
    lag = mx.where(along > 0, (k + dot(aside, aside)) / (time + mx.abs(along)), time - along)
    long = total(w * lag, (-2,)) * total(w * (time + along), (-2,))
    square = mx.where(is_long, long, z0 * z0 - dot(z, z))
    return (z * mx.sqrt(k / mx.where(square == 0, 1, square))).squeeze(-2)
