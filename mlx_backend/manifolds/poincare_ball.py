"""The Poincaré ball."""

import math

import mlx.core as mx

import refopt
from mlx_backend.kernels.norms import root
from mlx_backend.kernels.workarounds import kernel_input
from mlx_backend.manifolds.manifold import Manifold
from mlx_backend.manifolds.vectors import dot, norm, per_point, ratio
from refopt.arrays import Shape


class PoincareBall(Manifold):
    """`refopt.PoincareBall` on MLX, with the arguments `c` and `margin`."""

    SPEC = refopt.PoincareBall

    @property
    def _c(self) -> mx.array:
        return kernel_input(self.spec.c)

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

    def _add(self, x: mx.array, y: mx.array) -> mx.array:
        spread = self._dot(x + y, x + y)
        return (self._gap(x) * (x + y) + spread * x) / (self._gap(x) * self._gap(y) + spread)

    def exp(self, x: mx.array, u: mx.array) -> mx.array:
        length, gap = root(self._dot(u, u)), self._gap(x)
        return self.project(self._add(x, u * ratio(mx.tanh(length / gap), length, 1 / gap)))

    def log(self, x: mx.array, y: mx.array) -> mx.array:
        s, gap = self._add(-x, y), self._gap(x)
        return s * gap * ratio(self.distance(x, y)[..., None] / 2, norm(s), 1)

    def distance(self, x: mx.array, y: mx.array) -> mx.array:
        z = self._dot(x - y, x - y) / (self._gap(x) * self._gap(y))
        return (kernel_input(2 / math.sqrt(self.spec.c)) * mx.arcsinh(root(z))).squeeze(-1)

    def contains(self, x: mx.array) -> mx.array:
        return self._dot(x, x).squeeze(-1) < 1

    def random(self, shape: Shape, key: mx.array | None = None) -> mx.array:
        u = mx.random.normal(shape, key=key) / math.sqrt(4 * self.spec.c * shape[-1])
        return self.exp(mx.zeros(shape), u)


def _gap_of(square: mx.array) -> mx.array:
    return mx.maximum(1 - square, 1e-15)
