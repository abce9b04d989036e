"""The Poincaré ball."""

import math

import mlx.core as mx

import refopt
from mlx_backend.manifolds.manifold import Manifold
from mlx_backend.manifolds.vectors import dot, norm, ratio, root
from mlx_backend.scalars import scalar
from refopt.arrays import Shape


class PoincareBall(Manifold):
    """`refopt.PoincareBall` on MLX, with the arguments `c` and `margin`."""

    SPEC = refopt.PoincareBall

    def _dot(self, a: mx.array, b: mx.array) -> mx.array:
        """c⟨a, b⟩: the product in the ball of radius 1."""
        return scalar(self.spec.c) * dot(a, b)

    def _gap(self, x: mx.array) -> mx.array:
        return _gap_of(self._dot(x, x))

    def _shrink(self, square: mx.array) -> mx.array:
        """What takes a point with this c‖x‖² to within the margin."""
        radius = 1 - self.spec.margin
        limit = scalar(radius * radius)
        return mx.where(square > limit, scalar(radius) * mx.rsqrt(mx.maximum(square, limit)), 1)

    def project(self, x: mx.array) -> mx.array:
        return x * self._shrink(self._dot(x, x))

    def project_tangent(self, x: mx.array, u: mx.array) -> mx.array:
        return u

    def riemannian_gradient(self, x: mx.array, g: mx.array) -> mx.array:
        return g * mx.square(self._gap(x) / 2)

    def inner(self, x: mx.array, u: mx.array, v: mx.array) -> mx.array:
        return dot(u, v) * mx.square(2 / self._gap(x))

    def gradient_and_square(self, x: mx.array, g: mx.array) -> tuple[mx.array, mx.array]:
        return self.riemannian_gradient(x, g), dot(g, g) * mx.square(self._gap(x) / 2)

    def transport(self, x: mx.array, y: mx.array, v: mx.array) -> mx.array:
        e = y - x
        products = (self._dot(a, b) for a, b in ((x, x), (x, e), (e, e), (x, v), (e, v)))
        of_x, of_e = _gyration(*products)
        return (v + of_x * x + of_e * e) * (self._gap(y) / self._gap(x))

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
        return (scalar(2 / math.sqrt(self.spec.c)) * mx.arcsinh(root(z))).squeeze(-1)

    def contains(self, x: mx.array) -> mx.array:
        return self._dot(x, x).squeeze(-1) < 1

    def random(self, shape: Shape, key: mx.array | None = None) -> mx.array:
        u = mx.random.normal(shape, key=key) / math.sqrt(4 * self.spec.c * shape[-1])
        return self.exp(mx.zeros(shape), u)


def _gap_of(square: mx.array) -> mx.array:
    return mx.maximum(1 - square, 1e-15)


def _gyration(
    xx: mx.array, xe: mx.array, ee: mx.array, xv: mx.array, ev: mx.array
) -> tuple[mx.array, mx.array]:
    """The multiples of x and of the step e that gyr[x + e, −x] adds to v, from their products."""
    p = _gap_of(xx) - xe
    twice = 2 / (p * p + (xx * ee - xe * xe))
    return twice * ((p + xe) * ev - ee * xv), twice * ((xe - p) * xv - xx * ev)
