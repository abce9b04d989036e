"""The Poincaré ball."""

import math

import mlx.core as mx

import refopt
from mlx_backend.kernels.norms import root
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


class PoincareBall(Hyperbolic):
    """`refopt.PoincareBall` on MLX. If `c` is an array, every map has a gradient for it."""

    SPEC = refopt.PoincareBall
    SIZE = "c"

    def __init__(self, c: Size = SPEC.c, margin: float = SPEC.margin) -> None:
        super().__init__(c, margin=margin)

    @staticmethod
    def _size_for(curvature: Size) -> Size:
        return curvature

    @property
    def _c(self) -> mx.array:
        return kernel_input(self.c)

    @property
    def _radius(self) -> mx.array:
        return kernel_input(1 / square_root(self.c))

    def _dot(self, a: mx.array, b: mx.array) -> mx.array:
        """c⟨a, b⟩: the product in the ball of radius 1."""
        return self._c * dot(a, b)

    def _gap(self, x: mx.array) -> mx.array:
        return _gap_of(self._dot(x, x))

    def _shrink(self, square: mx.array) -> mx.array:
        """What takes a point with this c‖x‖² to within the margin."""
        radius = 1 - self.spec.margin
        limit = kernel_input(radius * radius)
        return mx.where(
            square > limit, kernel_input(radius) * mx.rsqrt(mx.maximum(square, limit)), 1
        )

    def project(self, x: mx.array) -> mx.array:
        x = bounded(x)
        return x * per_point(self._shrink(self._dot(x, x)))

    def project_tangent(self, x: mx.array, u: mx.array) -> mx.array:
        return u

    def riemannian_gradient(self, x: mx.array, g: mx.array) -> mx.array:
        return g * per_point(mx.square(self._gap(x) / 2))

    def inner(self, x: mx.array, u: mx.array, v: mx.array) -> mx.array:
        return dot(u, v) * mx.square(2 / self._gap(x))

    def gradient_and_square(self, x: mx.array, g: mx.array) -> tuple[mx.array, mx.array]:
        weight = mx.square(_gap_of(self._c * dot(x, x)) / 2)
        return g * per_point(weight), dot(g, g) * weight

    def transport(self, x: mx.array, y: mx.array, v: mx.array) -> mx.array:
        e = y - x
        xx, xe, ee, xv, ev = (self._dot(*pair) for pair in ((x, x), (x, e), (e, e), (x, v), (e, v)))
        p = _gap_of(xx) - xe
        twice = 2 / (p * p + (xx * ee - xe * xe))
        of_x, of_e = twice * ((p + xe) * ev - ee * xv), twice * ((xe - p) * xv - xx * ev)
        return (v + of_x * x + of_e * e) * (self._gap(y) / self._gap(x))

    def move(self, x: mx.array, v: mx.array, scale: mx.array) -> tuple[mx.array, mx.array]:
        """All of it happens in the plane of x and v, so three products per point are enough."""
        xx, xv, vv = (self._c * dot(*pair) for pair in ((x, x), (x, v), (v, v)))
        yy = xx + scale * (2 * xv + scale * vv)
        shrink = self._shrink(yy)
        b = shrink * scale
        p = _gap_of(xx) - ((shrink - 1) * xx + b * xv)
        qq = b * (b * mx.maximum(xx * vv - xv * xv, 0))  # b² overflows if v and eps are 0
        gain = _gap_of(shrink * shrink * yy) / _gap_of(xx) / (p * p + qq)
        of_v, of_x = gain * (p * (p - 2 * b * xv) - qq), gain * (2 * p * b * vv)
        return per_point(shrink) * x + per_point(b) * v, per_point(of_v) * v + per_point(of_x) * x

    def mobius_add(self, x: mx.array, y: mx.array) -> mx.array:
        spread, gap = self._dot(x + y, x + y), self._gap(x)
        return self.project((gap * (x + y) + spread * x) / (gap * self._gap(y) + spread))

    def _from_centre(self, u: mx.array, gap: mx.array | float) -> mx.array:
        u = bounded(u)
        length = root(self._dot(u, u))
        return u * ratio(mx.tanh(length / gap), length, 1 / gap)

    def exp(self, x: mx.array, u: mx.array) -> mx.array:
        return self.mobius_add(x, self._from_centre(u, self._gap(x)))

    def exp0(self, u: mx.array) -> mx.array:
        return self.project(self._from_centre(u, 1.0))

    def log(self, x: mx.array, y: mx.array) -> mx.array:
        s, gap = self.mobius_add(-x, y), self._gap(x)
        return s * gap * ratio(self.distance(x, y)[..., None] / 2, norm(s), 1)

    def log0(self, x: mx.array) -> mx.array:
        length = root(self._dot(x, x))
        return x * ratio(mx.arcsinh(length * mx.rsqrt(self._gap(x))), length, 1)

    def distance(self, x: mx.array, y: mx.array) -> mx.array:
        sinh = root(self._dot(x - y, x - y)) * mx.rsqrt(self._gap(x)) * mx.rsqrt(self._gap(y))
        return 2 * self._radius * mx.arcsinh(sinh).squeeze(-1)

    def _in_unit_ball(self, x: mx.array) -> tuple[mx.array, mx.array]:
        return x / self._radius, self._gap(x)

    def _sinh_to_hyperplane(self, x: mx.array, p: mx.array, a: mx.array) -> mx.array:
        e, normal = x - p, ratio(a, norm(a), 0) / self._radius
        return (
            2 * (dot(e, normal) - self._dot(e, e) * (dot(p, normal) / self._gap(p))) / self._gap(x)
        )

    def mobius_matvec(self, m: mx.array, x: mx.array) -> mx.array:
        return self.exp0(multiplied(m, self.log0(x)))

    def centroid(self, x: mx.array, weights: mx.array | None = None) -> mx.array:
        s = spatial_centroid(2 / self._gap(x) * x, weights, 1 / self._c)
        return s / (1 + mx.sqrt(1 + self._dot(s, s)))

    def to_lorentz(self, x: mx.array) -> mx.array:
        """The same point on `Lorentz(k=1 / c)`, which has one more coordinate."""
        s = 2 / self._gap(x) * x
        return mx.concatenate([mx.sqrt(1 / self._c + dot(s, s)), s], axis=-1)

    def contains(self, x: mx.array) -> mx.array:
        return self._dot(x, x).squeeze(-1) < 1

    def random(self, shape: Shape, key: mx.array | None = None) -> mx.array:
        return self.exp0(mx.random.normal(shape, key=key) * self._radius / math.sqrt(4 * shape[-1]))


def _gap_of(square: mx.array) -> mx.array:
    return mx.maximum(1 - square, 1e-15)
