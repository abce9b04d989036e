"""The unit sphere."""

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.manifolds.manifold import Manifold
from mlx_backend.manifolds.vectors import dot, norm, per_point, ratio


class Sphere(Manifold):
    """`refopt.Sphere` on MLX: unit vectors along the last axis."""

    SPEC = refopt.Sphere

    def project(self, x: mx.array) -> mx.array:
        top = mx.abs(mx.stop_gradient(x)).max(-1, keepdims=True)
        first_axis = mx.array(np.eye(1, x.shape[-1])[0], x.dtype)
        return _normalized(mx.where(top == 0, first_axis, x / mx.where(top == 0, 1, top)))

    def project_tangent(self, x: mx.array, u: mx.array) -> mx.array:
        return u - dot(x, u) * x

    def gradient_and_square(self, x: mx.array, g: mx.array) -> tuple[mx.array, mx.array]:
        r = g - dot(x, g) * x
        return r, dot(r, r)

    def move(self, x: mx.array, v: mx.array, scale: mx.array) -> tuple[mx.array, mx.array]:
        z = x + per_point(scale) * v
        y = z * per_point(mx.rsqrt(dot(z, z)))
        return y, v - dot(y, v) * y

    def exp(self, x: mx.array, u: mx.array) -> mx.array:
        angle = norm(u)
        return x * mx.cos(angle) + u * ratio(mx.sin(angle), angle, 1)

    def log(self, x: mx.array, y: mx.array) -> mx.array:
        self.spec.check_has_tangents(x.shape)
        is_far = dot(x, y) < 0
        u = self.project_tangent(x, self.project_tangent(x, mx.where(is_far, y + x, y - x)))
        smallest = mx.argmin(mx.abs(mx.stop_gradient(x)), axis=-1, keepdims=True)
        axis = (mx.arange(x.shape[-1]) == smallest).astype(u.dtype)
        is_antipode = is_far & (norm(u) < 4 * mx.finfo(u.dtype).eps)
        u = mx.where(is_antipode, self.project_tangent(x, axis), u)
        return u * ratio(self.distance(x, y)[..., None], norm(u), 1)

    def distance(self, x: mx.array, y: mx.array) -> mx.array:
        return 2 * mx.arctan2(norm(x - y), norm(x + y)).squeeze(-1)

    def contains(self, x: mx.array) -> mx.array:
        return mx.abs(norm(x) - 1).squeeze(-1) <= self.spec.SLACK

    def stabilize(self, x: mx.array, v: mx.array) -> tuple[mx.array, mx.array]:
        x = _normalized(x)  # a point that has only drifted needs none of `project`'s care
        return x, self.project_tangent(x, v)


def _normalized(x: mx.array) -> mx.array:
    return x / per_point(mx.sqrt(dot(x, x)))
