"""The Lorentz model. As in the reference, every map works on the spatial coordinates."""

import math

import mlx.core as mx

import refopt
from mlx_backend.manifolds.manifold import Manifold
from mlx_backend.manifolds.vectors import dot, norm, ratio, root
from mlx_backend.scalars import scalar
from refopt.arrays import Shape


class Lorentz(Manifold):
    """`refopt.Lorentz` on MLX, with the arguments `k` and `max_radius`."""

    SPEC = refopt.Lorentz

    @property
    def _k(self) -> mx.array:
        return scalar(self.spec.k)

    def _time(self, s: mx.array) -> mx.array:
        return mx.sqrt(self._k + dot(s, s))

    def _point(self, s: mx.array) -> mx.array:
        limit = scalar(math.sqrt(self.spec.k) * math.sinh(self.spec.max_radius))
        s = s * (limit / mx.maximum(norm(s), limit))
        return mx.concatenate([self._time(s), s], axis=-1)

    def _tangent(self, s: mx.array, u: mx.array) -> mx.array:
        return mx.concatenate([dot(s, u) / self._time(s), u], axis=-1)

    def _inner(self, s: mx.array, u: mx.array, v: mx.array) -> mx.array:
        square, su, sv = dot(s, s), dot(s, u), dot(s, v)
        # The parts of u and v along s, as multiples of s.
        a, b = ratio(su, square, 0), ratio(sv, square, 0)
        return a * sv * self._k / (self._k + square) + dot(u - a * s, v - b * s)

    def _chord(self, s: mx.array, t: mx.array) -> mx.array:
        """⟨y − x, y − x⟩. Directions have no gradient at the origin, so near it they are unused."""
        k, root_k = self._k, scalar(math.sqrt(self.spec.k))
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
        return self._point(x[..., 1:])

    def project_tangent(self, x: mx.array, u: mx.array) -> mx.array:
        return self._projected(x[..., 1:], -u[..., :1], u[..., 1:])

    def riemannian_gradient(self, x: mx.array, g: mx.array) -> mx.array:
        return self._projected(x[..., 1:], g[..., :1], g[..., 1:])

    def _projected(self, s: mx.array, first: mx.array, u: mx.array) -> mx.array:
        return self._tangent(s, u + (dot(s, u) + self._time(s) * first) / self._k * s)

    def inner(self, x: mx.array, u: mx.array, v: mx.array) -> mx.array:
        return self._inner(x[..., 1:], u[..., 1:], v[..., 1:])

    def retract(self, x: mx.array, u: mx.array) -> mx.array:
        return self.exp(x, u)

    def transport(self, x: mx.array, y: mx.array, v: mx.array) -> mx.array:
        s, t, v = x[..., 1:], y[..., 1:], v[..., 1:]
        share = self._inner(s, self._toward(s, t), v) / (2 * self._k + self._chord(s, t) / 2)
        return self._tangent(t, v + share * (s + t))

    def exp(self, x: mx.array, u: mx.array) -> mx.array:
        s, u = x[..., 1:], u[..., 1:]
        length = root(self._inner(s, u, u) / self._k)
        angle = mx.minimum(length, scalar(2 * self.spec.max_radius))
        return self._point(s * mx.cosh(angle) + u * ratio(mx.sinh(angle), length, 1))

    def log(self, x: mx.array, y: mx.array) -> mx.array:
        s, t = x[..., 1:], y[..., 1:]
        angle = self._angle(s, t)
        return self._tangent(s, self._toward(s, t) * ratio(angle, mx.sinh(angle), 1))

    def _angle(self, s: mx.array, t: mx.array) -> mx.array:
        return 2 * mx.arcsinh(root(self._chord(s, t) / (4 * self._k)))

    def distance(self, x: mx.array, y: mx.array) -> mx.array:
        return scalar(math.sqrt(self.spec.k)) * self._angle(x[..., 1:], y[..., 1:]).squeeze(-1)

    def contains(self, x: mx.array) -> mx.array:
        slack = self.spec.SLACK
        limit = math.sqrt(self.spec.k) * math.cosh(self.spec.max_radius) * (1 + slack)
        error = mx.abs(x[..., 0] / self._time(x[..., 1:]).squeeze(-1) - 1)
        return (error <= slack) & (x[..., 0] <= limit)

    def random(self, shape: Shape, key: mx.array | None = None) -> mx.array:
        return self.project(mx.random.normal(shape, key=key) * math.sqrt(self.spec.k / shape[-1]))

    def stabilize(self, x: mx.array, v: mx.array) -> tuple[mx.array, mx.array]:
        x = self.project(x)
        return x, self._tangent(x[..., 1:], v[..., 1:])
