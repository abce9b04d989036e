"""The Lorentz model. As in the reference, every map works on the spatial coordinates."""

import math

import mlx.core as mx

import refopt
from mlx_backend.kernels.norms import root
from mlx_backend.kernels.sums import total
from mlx_backend.kernels.workarounds import kernel_input
from mlx_backend.manifolds.hyperbolic import (
    Hyperbolic,
    Size,
    multiplied,
    spatial_centroid,
    square_root,
)
from mlx_backend.manifolds.vectors import bounded, dot, norm, per_point, ratio
from refopt.arrays import Shape


class Lorentz(Hyperbolic):
    """`refopt.Lorentz` on MLX. If `k` is an array, every map has a gradient for it."""

    SPEC = refopt.Lorentz
    SIZE = "k"

    def __init__(self, k: Size = SPEC.k, max_radius: float = SPEC.max_radius) -> None:
        super().__init__(k, max_radius=max_radius)

    @staticmethod
    def _size_for(curvature: Size) -> Size:
        return 1 / curvature

    @property
    def _k(self) -> mx.array:
        return kernel_input(self.k)

    @property
    def _radius(self) -> mx.array:
        return kernel_input(square_root(self.k))

    def _time(self, s: mx.array) -> mx.array:
        return mx.sqrt(self._k + dot(s, s))

    def _shrink(self, length: mx.array) -> mx.array:
        """What takes a spatial part of this length to within `max_radius`."""
        limit = kernel_input(square_root(self.k) * math.sinh(self.spec.max_radius))
        return limit / mx.maximum(length, limit)

    def _tangent(self, s: mx.array, u: mx.array) -> mx.array:
        return _with_first(dot(s, u) / self._time(s), u)

    def _inner(self, s: mx.array, u: mx.array, v: mx.array) -> mx.array:
        square, su, sv = dot(s, s), dot(s, u), dot(s, v)
        # The parts of u and v along s, as multiples of s.
        a, b = ratio(su, square, 0), ratio(sv, square, 0)
        return a * sv * self._k / (self._k + square) + dot(u - a * s, v - b * s)

    def _chord(self, s: mx.array, t: mx.array) -> mx.array:
        """⟨y − x, y − x⟩. Directions have no gradient at the origin, so near it they are unused."""
        k, root_k = self._k, self._radius
        x0, y0, a, b = self._time(s), self._time(t), norm(s), norm(t)
        in_ball = t / (root_k + y0) - s / (root_k + x0)
        near = dot(in_ball, in_ball) * (root_k + x0) * (root_k + y0)
        is_far = mx.minimum(a, b) > root_k
        a, b = mx.maximum(a, root_k), mx.maximum(b, root_k)
        sinh, turn = dot(t - s, t + s) / (b * x0 + a * y0), t / b - s / a
        radial = 2 * k * sinh * sinh / (1 + mx.sqrt(1 + sinh * sinh))
        return mx.where(is_far, radial + a * b * dot(turn, turn), near)

    def _toward(self, s: mx.array, t: mx.array) -> mx.array:
        return t - s - self._chord(s, t) / (2 * self._k) * s

    def project(self, x: mx.array) -> mx.array:
        s = bounded(_space(x))
        s = s * per_point(self._shrink(norm(s)))
        return _with_first(self._time(s), s)

    def project_tangent(self, x: mx.array, u: mx.array) -> mx.array:
        return self._projected(_space(x), -_first(u), _space(u))

    def riemannian_gradient(self, x: mx.array, g: mx.array) -> mx.array:
        return self._projected(_space(x), _first(g), _space(g))

    def _projected(self, s: mx.array, first: mx.array, u: mx.array) -> mx.array:
        return self._tangent(s, u + (dot(s, u) + self._time(s) * first) / self._k * s)

    def inner(self, x: mx.array, u: mx.array, v: mx.array) -> mx.array:
        return self._inner(_space(x), _space(u), _space(v))

    def retract(self, x: mx.array, u: mx.array) -> mx.array:
        return self.exp(x, u)

    def transport(self, x: mx.array, y: mx.array, v: mx.array) -> mx.array:
        s, t, v = _space(x), _space(y), _space(v)
        share = self._inner(s, self._toward(s, t), v) / (2 * self._k + self._chord(s, t) / 2)
        return self._tangent(t, v + share * (s + t))

    def _geodesic(self, length: mx.array) -> tuple[mx.array, mx.array]:
        """exp(x, u) is the first times x plus the second times u, if u has this length."""
        length = length * kernel_input(1 / square_root(self.k))
        angle = mx.minimum(length, kernel_input(2 * self.spec.max_radius))
        sinh = mx.sinh(angle)
        return mx.sqrt(1 + sinh * sinh), ratio(sinh, length, 1)

    def exp(self, x: mx.array, u: mx.array) -> mx.array:
        s, u = _space(x), bounded(_space(u))
        of_s, of_u = self._geodesic(root(self._inner(s, u, u)))
        return self.project(of_s * s + of_u * u)

    def exp0(self, u: mx.array) -> mx.array:
        u = bounded(_space(u))
        return self.project(self._geodesic(norm(u))[1] * u)

    def decay_gradient(self, x: mx.array) -> mx.array:
        sinh = root(_spatial_dot(x, x) / self._k)
        cosh = mx.sqrt(1 + sinh * sinh)
        angle = mx.log1p(sinh + sinh * sinh / (1 + cosh))  # a generated kernel has no arcsinh
        return _space(x) * per_point(ratio(angle, sinh * cosh, 1))

    def gradient_and_square(self, x: mx.array, g: mx.array) -> tuple[mx.array, mx.array]:
        """The first coordinate of this gradient is wrong. No map reads it."""
        radius, along, across, _ = _split(x, g)
        radial = along * self._time_of(x) + radius * _first(g)
        return g + per_point(self._share(x, g)) * x, across + radial * radial / self._k

    def _time_of(self, x: mx.array) -> mx.array:
        return mx.sqrt(self._k + _spatial_dot(x, x))

    def _share(self, x: mx.array, g: mx.array) -> mx.array:
        """The multiple of x that the Riemannian gradient adds to g."""
        return (_spatial_dot(x, g) + self._time_of(x) * _first(g)) / self._k

    def follow(self, x: mx.array, g: mx.array, scale: mx.array) -> mx.array:
        radius, along, across, rest = _split(x, g)
        return self._move(x, scale, radius, along + self._share(x, g) * radius, across, rest)[0]

    def move(self, x: mx.array, v: mx.array, scale: mx.array) -> tuple[mx.array, mx.array]:
        return self._move(x, scale, *_split(x, v))

    def _move(self, x: mx.array, scale: mx.array, *split: mx.array) -> tuple[mx.array, mx.array]:
        """All of it happens in the plane of x and v, so it is worked out on numbers per point."""
        k, x0, (radius, along, across, rest) = self._k, self._time_of(x), split
        a, b = self._geodesic(mx.abs(scale) * root(across + k * mx.square(along / x0)))
        b = b * scale
        ahead, aside = a * radius + b * along, b * (b * across)  # b² overflows if v and eps are 0
        reach = root(ahead * ahead + aside)
        shrink = self._shrink(reach)
        b, ahead, reach, aside = b * shrink, ahead * shrink, reach * shrink, aside * shrink * shrink
        y0 = mx.sqrt(k + reach * reach)
        # reach − ahead, and the sinh of the change of radius, both without cancellation.
        lag = mx.where(ahead > 0, ratio(aside, reach + mx.abs(ahead), 0), reach - ahead)
        sinh = ratio((reach - radius) * (reach + radius), reach * x0 + radius * y0, 0)
        product = b * across + along * (k * sinh / x0 - lag)
        share = product / (k + k * mx.sqrt(1 + sinh * sinh) + radius * lag)
        v0 = (ahead * (along + share * radius) + b * across + share * reach * reach) / y0
        # In terms of x and v themselves, a long step inward would cancel to noise.
        t = per_point(ratio(ahead, radius, 0)) * x + per_point(b) * rest
        of_x = ratio(along + share * (radius + ahead), radius, 0)
        w = per_point(of_x) * x + per_point(1 + share * b) * rest
        # What noise is left must not take the point off the manifold, so it is measured once more.
        length = root(_spatial_dot(t, t))
        shrink = self._shrink(length)
        y = _with_first(mx.sqrt(k + mx.square(shrink * length)), per_point(shrink) * t)
        return y, _with_first(v0, w)

    def log(self, x: mx.array, y: mx.array) -> mx.array:
        s, t = _space(x), _space(y)
        angle = self._angle(s, t)
        return self._tangent(s, self._toward(s, t) * ratio(angle, mx.sinh(angle), 1))

    def _angle(self, s: mx.array, t: mx.array) -> mx.array:
        return 2 * mx.arcsinh(root(self._chord(s, t) / (4 * self._k)))

    def log0(self, x: mx.array) -> mx.array:
        sinh = norm(_space(x)) / self._radius
        return _space(x) * ratio(mx.arcsinh(sinh), sinh, 1)

    def distance(self, x: mx.array, y: mx.array) -> mx.array:
        return self._radius * self._angle(x[..., 1:], y[..., 1:]).squeeze(-1)

    def _in_unit_ball(self, x: mx.array) -> tuple[mx.array, mx.array]:
        divisor = self._radius + self._time(x[..., 1:])
        return x[..., 1:] / divisor, 2 * self._radius / divisor

    def to_ball(self, x: mx.array) -> mx.array:
        """The same point in `PoincareBall(c=1 / k)`, which has one coordinate less."""
        return self._radius * self._in_unit_ball(x)[0]

    def _sinh_to_hyperplane(self, x: mx.array, p: mx.array, a: mx.array) -> mx.array:
        s, t, a = p[..., 1:], x[..., 1:], a[..., 1:]
        length = self._radius * root(self._inner(s, a, a))
        return ratio(self._inner(s, self._toward(s, t), a), length, 0)

    def mobius_add(self, x: mx.array, y: mx.array) -> mx.array:
        s, t, radius = _space(x), _space(y), self._radius
        rise = dot(t - s, t + s) / (self._time(t) + self._time(s))
        share = (rise + self._chord(-s, t) / (2 * radius)) / (radius + self._time(s))
        return self.project(s + t + share * s)

    def mobius_matvec(self, m: mx.array, x: mx.array) -> mx.array:
        return self.exp0(_after_zero(multiplied(m, self.log0(x)[..., 1:])))

    def centroid(self, x: mx.array, weights: mx.array | None = None) -> mx.array:
        return self.project(spatial_centroid(_space(x), weights, self._k))

    def contains(self, x: mx.array) -> mx.array:
        slack = self.spec.SLACK
        limit = self._radius * math.cosh(self.spec.max_radius) * (1 + slack)
        error = mx.abs(x[..., 0] / self._time(x[..., 1:]).squeeze(-1) - 1)
        return (error <= slack) & (x[..., 0] <= limit)

    def random(self, shape: Shape, key: mx.array | None = None) -> mx.array:
        self.check_shape(tuple(shape))
        return self.project(mx.random.normal(shape, key=key) * self._radius / math.sqrt(shape[-1]))

    def stabilize(self, x: mx.array, v: mx.array) -> tuple[mx.array, mx.array]:
        x = self.project(x)
        return x, self._tangent(_space(x), _space(v))


def _is_first(a: mx.array) -> mx.array:
    """A generated kernel works on whole rows, so coordinates are selected and not sliced off."""
    return mx.arange(a.shape[-1]) == 0


def _space(a: mx.array) -> mx.array:
    """The spatial coordinates, after a zero in place of the first."""
    return mx.where(_is_first(a), 0, a)


def _after_zero(s: mx.array) -> mx.array:
    return mx.concatenate([mx.zeros((*s.shape[:-1], 1)), s], axis=-1)


def _first(a: mx.array) -> mx.array:
    return mx.where(_is_first(a), a, 0).sum(-1, keepdims=True)


def _with_first(first: mx.array, a: mx.array) -> mx.array:
    return mx.where(_is_first(a), per_point(first), a)


def _spatial_dot(a: mx.array, b: mx.array) -> mx.array:
    return total(_space(a * b))


def _split(x: mx.array, u: mx.array) -> tuple[mx.array, mx.array, mx.array, mx.array]:
    """In space: ‖x‖, the length of u along x, the rest's squared length, and that rest."""
    square, product = _spatial_dot(x, x), _spatial_dot(x, u)
    rest, radius = u - per_point(ratio(product, square, 0)) * x, root(square)
    return radius, ratio(product, radius, 0), _spatial_dot(rest, rest), rest
