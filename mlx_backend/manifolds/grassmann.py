"""The Grassmann manifold, by matrix products alone."""

import mlx.core as mx

import refopt
from mlx_backend.kernels.sums import column_products
from mlx_backend.kernels.workarounds import kernel_input, minus_product
from mlx_backend.manifolds import frames
from mlx_backend.manifolds.frame_manifold import FrameManifold
from mlx_backend.manifolds.matrices import identity_like, product, sym
from refopt.manifolds.frames import also_wide


class Grassmann(FrameManifold):
    """`refopt.Grassmann` on MLX, with the argument `max_step`."""

    SPEC = refopt.Grassmann

    @also_wide
    def project(self, x: mx.array) -> mx.array:
        return frames.nearest_frame(x)

    @also_wide
    def project_tangent(self, x: mx.array, u: mx.array) -> mx.array:
        return minus_product(u, x, column_products(x, u))

    @also_wide
    def retract(self, x: mx.array, u: mx.array) -> mx.array:
        return frames.polar_retraction(x, u, self.spec.max_step)

    @also_wide
    def exp(self, x: mx.array, u: mx.array) -> mx.array:
        x, u = mx.broadcast_arrays(x, u)
        no_turn = mx.zeros((*x.shape[:-2], x.shape[-1], x.shape[-1]), x.dtype)
        return frames.geodesic(x, no_turn, frames.outside(x, u))

    @also_wide
    def log(self, x: mx.array, y: mx.array) -> mx.array:
        x, y = mx.broadcast_arrays(x, y)
        facing = product(y, frames.nearest_frame(frames.inner_products(y, x)))
        cosines = sym(frames.inner_products(x, facing))
        return product(frames.outside(x, facing - x), _angle_over_sine(cosines))


def _angle_over_sine(cosines: mx.array) -> mx.array:
    """θ / sin θ of a symmetric matrix with the eigenvalues cos θ ≥ 0.

    With h = 1 − cos θ it is 1 + h/3 · (1 + 2h/5 · (1 + 3h/7 · …)), which gains a bit with each
    term. A series needs no eigenvectors, which have no derivative at repeated angles.
    """
    result = identity = identity_like(cosines)
    gap = identity - cosines
    for order in range(8 * cosines.itemsize - 8, 0, -1):
        result = identity + product(gap, result) * kernel_input(order) / kernel_input(2 * order + 1)
    return result
