"""The Stiefel manifold, by matrix products alone unless the QR retraction is asked for."""

import math

import mlx.core as mx

import refopt
from mlx_backend.kernels.sums import column_products
from mlx_backend.kernels.workarounds import kernel_input
from mlx_backend.manifolds.manifold import Manifold
from mlx_backend.manifolds.matrices import expm, frobenius, identity_like, product, sym
from mlx_backend.manifolds.vectors import per_point


class Stiefel(Manifold):
    """`refopt.Stiefel` on MLX, with the arguments `retraction` and `max_step`.

    The QR retraction runs on the CPU.
    """

    SPEC = refopt.Stiefel

    def project(self, x: mx.array) -> mx.array:
        """The polar factor, if no singular value is below 1e-6 of the Frobenius norm."""
        x = x / frobenius(x)
        for a, b in _newton_schulz(1e-6, boldest=1.4):
            gram = column_products(x, x, product)
            x = kernel_input(a) * x - kernel_input(b) * product(x, gram)
        return _polished(x)

    def project_tangent(self, x: mx.array, u: mx.array) -> mx.array:
        return mx.addmm(u, x, sym(column_products(x, u)), alpha=-1)

    def retract(self, x: mx.array, u: mx.array) -> mx.array:
        if self.spec.retraction == "qr":
            q, r = mx.linalg.qr(x + u, stream=mx.cpu)
            return q * mx.where(mx.diagonal(r, axis1=-2, axis2=-1) < 0, -1, 1)[..., None, :]
        limit = kernel_input(self.spec.max_step)
        y = x + u * per_point(limit / mx.maximum(frobenius(u), limit))
        # The eigenvalues of YᵀY = I + UᵀU lie between 1 and `bound`. Iterating on it, p × p,
        # finds its inverse root.
        gram, identity = column_products(y, y), identity_like(y)
        bound = per_point(1 + frobenius(gram - identity))
        gram, inverse_root = gram / bound, identity * per_point(mx.rsqrt(bound))
        for a, b in _newton_schulz(1 / math.hypot(1, self.spec.max_step)):
            factor = kernel_input(a) * identity - kernel_input(b) * gram
            gram, inverse_root = factor @ gram @ factor, inverse_root @ factor
        return _polished(y @ inverse_root)

    def exp(self, x: mx.array, u: mx.array) -> mx.array:
        x, u = mx.broadcast_arrays(x, u)
        a = column_products(x, u, product)
        upper = mx.concatenate([a, -column_products(u, u, product)], axis=-1)
        lower = mx.concatenate([mx.broadcast_to(identity_like(a), a.shape), a], axis=-1)
        flow = expm(mx.concatenate([upper, lower], axis=-2))[..., : x.shape[-1]]
        return product(product(mx.concatenate([x, u], axis=-1), flow), expm(-a))

    def log(self, x: mx.array, y: mx.array) -> mx.array:
        """By shooting, up to a distance of about 1. Where that fails, the result is NaN."""

        def tangent(u: mx.array) -> mx.array:
            return u - product(x, sym(column_products(x, u, product)))

        u = tangent(y - x)
        for _ in range(24):
            miss = y - self.exp(x, u)
            u = u + tangent(miss)
        return mx.where(frobenius(miss) <= self.spec.SLACK, u, math.nan)

    def distance(self, x: mx.array, y: mx.array) -> mx.array:
        return frobenius(self.log(x, y)).squeeze((-2, -1))

    def contains(self, x: mx.array) -> mx.array:
        return mx.all(mx.abs(_excess(x)) <= self.spec.SLACK, axis=(-2, -1))

    def stabilize(self, x: mx.array, v: mx.array) -> tuple[mx.array, mx.array]:
        x = _polished(x)
        return x, self.project_tangent(x, v)


def _newton_schulz(smallest: float, boldest: float = 1.69) -> list[tuple[float, float]]:
    """Steps σ ← a·σ − b·σ³ that take all of [smallest, 1] so near 1 that one polish ends it.

    Each is the classic (3σ − σ³) / 2 of a multiple of σ, chosen so that both ends of the
    interval land on the same value (Chen and Chow, 2014). The multiple is at most `boldest`: near
    √3 it folds the top of the interval down to nearly zero, where rounding errors weigh more.
    """
    steps = []
    while smallest < 1 - 1e-4:
        scale = min(math.sqrt(3 / (1 + smallest + smallest**2)), boldest)
        steps.append((1.5 * scale, 0.5 * scale**3))
        smallest = steps[-1][0] * smallest - steps[-1][1] * smallest**3
    return steps


def _polished(x: mx.array) -> mx.array:
    """One classic step, which squares the error."""
    return mx.addmm(x, x, _excess(x), alpha=-0.5)


def _excess(x: mx.array) -> mx.array:
    """XᵀX − I"""
    return column_products(x, x, product) - identity_like(x)
