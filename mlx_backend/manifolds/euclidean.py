"""Flat space."""

import mlx.core as mx

import refopt
from mlx_backend.manifolds.manifold import Manifold


class Euclidean(Manifold):
    """`refopt.Euclidean` on MLX: each element is a point."""

    SPEC = refopt.Euclidean

    def project(self, x: mx.array) -> mx.array:
        return x

    def project_tangent(self, x: mx.array, u: mx.array) -> mx.array:
        return u

    def exp(self, x: mx.array, u: mx.array) -> mx.array:
        return x + u

    def log(self, x: mx.array, y: mx.array) -> mx.array:
        return y - x

    def distance(self, x: mx.array, y: mx.array) -> mx.array:
        return mx.abs(y - x)

    def contains(self, x: mx.array) -> mx.array:
        return mx.isfinite(x)
