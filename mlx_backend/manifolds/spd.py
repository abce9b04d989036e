"""Symmetric positive definite matrices. Decompositions run on the CPU: Metal has none."""

import math

import mlx.core as mx

import refopt
from mlx_backend.kernels.sums import total
from mlx_backend.kernels.workarounds import kernel_input
from mlx_backend.manifolds import spectral
from mlx_backend.manifolds.manifold import Manifold
from mlx_backend.manifolds.matrices import frobenius, identity_like, largest, sym, transposed
from mlx_backend.manifolds.spectral import chain
from mlx_backend.manifolds.whitening import Whitening
from refopt.arrays import Shape
from refopt.manifolds.manifold import LARGEST_GRADIENT

# What a step lets a tangent reach, in length and in any element. Both leave float32 room for a
# square and for a sum of many.
LONGEST_TANGENT = 1e17
LARGEST_ELEMENT = 1e35


class SPD(Manifold):
    """`refopt.SPD` on MLX, with its bounds as arguments.

    Every map has first derivatives in reverse mode, also at repeated eigenvalues.
    """

    SPEC = refopt.SPD

    def project(self, x: mx.array) -> mx.array:
        def positive(values: mx.array) -> mx.array:
            top = mx.abs(values).max(-1, keepdims=True)
            lifted = mx.maximum(mx.abs(values), top * self._least_share(x))
            return mx.where(top == 0, kernel_input(self.spec.min_eigenvalue or 1), lifted)

        x = sym(x)
        is_definite = Whitening(x).roundness() > _resolution(x)
        return self._bounded(mx.where(is_definite, x, spectral.clipped(positive, x)))

    def project_tangent(self, x: mx.array, u: mx.array) -> mx.array:
        return sym(u)

    def riemannian_gradient(self, x: mx.array, g: mx.array) -> mx.array:
        return sym(chain(x, sym(g), x))

    def inner(self, x: mx.array, u: mx.array, v: mx.array) -> mx.array:
        at = Whitening(x)
        return total(at.whiten(u) * at.whiten(v), (-2, -1))

    def bounded_gradient(self, x: mx.array, g: mx.array) -> mx.array:
        # G times the units could overflow, so their largest stays out of the sum.
        units = Whitening(x).units
        top, share = largest(units), kernel_input(1 / LARGEST_GRADIENT)
        size = total(mx.abs(g) * (units / top) * share, (-2, -1))
        is_huge = size * top > 1
        return mx.where(is_huge, g / mx.where(is_huge, size, 1) / top, g)

    def decay_gradient(self, x: mx.array) -> mx.array:
        at = Whitening(x)
        return chain(at.inverse_root, at.inverse_root) / at.units

    def retract(self, x: mx.array, u: mx.array) -> mx.array:
        return self._retract(x, u, mx.array(1, u.dtype))

    def transport(self, x: mx.array, y: mx.array, v: mx.array) -> mx.array:
        start, end = Whitening(x), Whitening(y)
        factor, scale = start.factor_of(end)
        turn, white = spectral.gram_sqrtm(factor), start.whiten(v)
        # A tangent grows with its point, and could outgrow float32.
        room = kernel_input(LARGEST_ELEMENT) / largest(end.units)
        white = white * _shortening(white, room)
        return start.colour(chain(turn, white, turn)) * scale * scale

    def exp(self, x: mx.array, u: mx.array) -> mx.array:
        at = Whitening(x)
        white = at.whiten(u)
        # The exponential alone may be out of range where its product with X is not.
        shift = spectral.eigenvalues(white)[..., -1:]
        half = mx.exp(shift / 2)
        return at.colour(spectral.symmetric_expm(white - shift * identity_like(x))) * half * half

    def log(self, x: mx.array, y: mx.array) -> mx.array:
        at = Whitening(x)
        return at.colour(_whitened_log(at, y))

    def distance(self, x: mx.array, y: mx.array) -> mx.array:
        return frobenius(_whitened_log(Whitening(x), y)).squeeze((-2, -1))

    def contains(self, x: mx.array) -> mx.array:
        scaled = x / largest(x)
        symmetric = frobenius(scaled - transposed(scaled)) <= self.spec.SLACK * frobenius(scaled)
        return (symmetric & (Whitening(x).roundness() > 0)).squeeze((-2, -1))

    def random(self, shape: Shape, key: mx.array | None = None) -> mx.array:
        self.spec.check_shape(shape)
        return self._bounded(spectral.symmetric_expm(mx.random.normal(shape, key=key) / shape[-1]))

    def stabilize(self, x: mx.array, v: mx.array) -> tuple[mx.array, mx.array]:
        return sym(x), sym(v)  # every retraction has already kept the bounds

    def gradient_and_square(self, x: mx.array, g: mx.array) -> tuple[mx.array, mx.array]:
        """XGX grows with the square of X, so it is shortened to what float32 can hold."""
        at = Whitening(x)
        white = chain(at.root, _in_range(sym(g) * at.units), at.root)
        room = kernel_input(LARGEST_ELEMENT) / largest(at.units)
        share = _shortening(white, mx.minimum(room, kernel_input(LONGEST_TANGENT)))
        r = sym(chain(at.correlation, share * _in_range(sym(g) * at.units), at.correlation))
        return r * at.units, total(mx.square(share * white), (-2, -1))

    def move(self, x: mx.array, v: mx.array, scale: mx.array) -> tuple[mx.array, mx.array]:
        y = self._retract(x, v, scale)
        return y, self.transport(x, y, v)

    def _retract(self, x: mx.array, v: mx.array, scale: mx.array) -> mx.array:
        """The retraction of scale · v, a product that may overflow until it is shortened."""
        at, x = Whitening(x), sym(x)
        u = _in_range(scale * _in_range(sym(v) / at.units))
        half = chain(at.inverse_root, u)
        share = _shortening(chain(half, at.inverse_root), kernel_input(self.spec.LONGEST_STEP))
        u, half = share * u, share * half
        y = x + (u + sym(chain(transposed(half), half)) / 2) * at.units
        return self._bounded(self._safe(at, y, (y != x).any((-2, -1), keepdims=True)))

    def _safe(self, start: Whitening, y: mx.array, has_moved: mx.array) -> mx.array:
        end, least = Whitening(y), self._least_share(y)
        least = has_moved * mx.where(start.roundness() > 0.75 * least, least, _resolution(y))
        lifted = spectral.clipped(
            lambda values: mx.maximum(values, least * values[..., -1:]), end.correlation
        )
        y = y + (lifted - end.correlation) * end.units
        reach = kernel_input(math.sqrt(self.spec.SAFE_SCALE))
        lowest, highest = (
            mx.minimum(start.deviations, 1 / reach),
            mx.maximum(start.deviations, reach),
        )
        shrink = mx.clip(end.deviations, lowest, highest) / end.deviations
        return y * (shrink * transposed(shrink))

    def _least_share(self, x: mx.array) -> mx.array:
        """The share of the largest eigenvalue to which smaller ones are lifted for safety."""
        is_unbounded = self.spec.max_condition == math.inf
        return kernel_input(1 / self.spec.SAFE_CONDITION) if is_unbounded else _resolution(x)

    def _bounded(self, x: mx.array) -> mx.array:
        def bounded(values: mx.array) -> mx.array:
            values = mx.minimum(values, kernel_input(self.spec.max_eigenvalue))
            floor = values[..., -1:] / kernel_input(self.spec.max_condition)
            return mx.maximum(values, mx.maximum(floor, kernel_input(self.spec.min_eigenvalue)))

        return spectral.clipped(bounded, x) if self.spec.non_defaults() else x


def _resolution(x: mx.array) -> mx.array:
    """An eigenvalue below this share of the largest is lost in the rounding of X."""
    return kernel_input(2 * math.sqrt(x.shape[-1]) * mx.finfo(x.dtype).eps)


def _whitened_log(at: Whitening, y: mx.array) -> mx.array:
    factor, scale = at.factor_of(Whitening(y))
    return spectral.gram_logm(factor) + 2 * mx.log(scale) * identity_like(y)


def _in_range(a: mx.array) -> mx.array:
    """A without overflows, and small enough to be whitened."""
    return mx.clip(a, kernel_input(-1e28), kernel_input(1e28))


def _shortening(a: mx.array, limit: mx.array) -> mx.array:
    """The factor that takes the norm of A down to the limit, or exactly 1 if it is below."""
    top = mx.maximum(largest(a), 1)
    length = frobenius(a / top)
    is_long = length > limit / top
    return mx.where(is_long, mx.where(is_long, limit / top, 1) / mx.where(is_long, length, 1), 1)
