"""The Stiefel manifold, by matrix products alone unless the QR retraction is asked for."""

import math

import mlx.core as mx

import refopt
from mlx_backend.kernels.sums import column_products
from mlx_backend.kernels.workarounds import minus_product, try_eval, unmerged_zero
from mlx_backend.manifolds import frames
from mlx_backend.manifolds.frame_manifold import FrameManifold
from mlx_backend.manifolds.matrices import is_finite, largest, sym, transposed
from mlx_backend.manifolds.stiefel_paths import first_velocity
from refopt.manifolds.frames import also_wide
from refopt.manifolds.stiefel_paths import LARGEST_MISS, refuse_unjoined


class Stiefel(FrameManifold):
    """`refopt.Stiefel` on MLX, with the arguments `retraction` and `max_step`.

    The QR retraction runs on the CPU.
    """

    SPEC = refopt.Stiefel

    @also_wide
    def project(self, x: mx.array) -> mx.array:
        return frames.nearest_frame(x)

    @also_wide
    def project_tangent(self, x: mx.array, u: mx.array) -> mx.array:
        return minus_product(u, x, sym(column_products(x, u)))

    @also_wide
    def retract(self, x: mx.array, u: mx.array) -> mx.array:
        if self.spec.retraction == "polar":
            return frames.polar_retraction(x, u, self.spec.max_step)
        q, r = mx.linalg.qr(x + u + unmerged_zero(), stream=mx.cpu)
        return q * mx.where(mx.diagonal(r, axis1=-2, axis2=-1) < 0, -1, 1)[..., None, :]

    @also_wide
    def exp(self, x: mx.array, u: mx.array) -> mx.array:
        x, u = mx.broadcast_arrays(x, u)
        turn = frames.inner_products(x, u)
        return frames.geodesic(x, (turn - transposed(turn)) / 2, frames.outside(x, u))

    @also_wide
    def log(self, x: mx.array, y: mx.array) -> mx.array:
        """Raises where no geodesic is found. Under `mx.compile` or `mx.vmap`, that pair is NaN."""
        x, y = mx.broadcast_arrays(x, y)
        u = first_velocity(x, y)
        arrives = largest(self.exp(x, u) - y) <= LARGEST_MISS
        if try_eval(unjoined := (is_finite(x + y) & ~arrives).sum()):
            refuse_unjoined(int(unjoined), x.shape[-2] == x.shape[-1])
        return u * mx.where(arrives, 1, math.nan)
