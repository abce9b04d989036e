"""Squared Euclidean distances between all pairs of points, by matrix products.

‖x‖² + ‖y‖² − 2⟨x, y⟩ has an error of 1e-7 in float32. Near the rim of a ball, points that are far
apart have a smaller ‖x − y‖² than that. So each coordinate is cut into two pieces of 11 bits and a
rest. Sums of products of such pieces are exact, and only terms with the rest are rounded (Ozaki,
Ogita, Oishi and Rump, 2012).
"""

import math
from collections.abc import Callable

import mlx.core as mx

from mlx_backend.manifolds.matrices import product, transposed
from mlx_backend.manifolds.vectors import dot, norm

Pair = tuple[mx.array, mx.array]


def squared_distances(x: mx.array, y: mx.array) -> mx.array:
    """‖x − y‖² for the rows of x and y, none longer than 1. It is 0 where they coincide."""
    (xa, xb, xr), (ya, yb, yr) = _pieces(x), _pieces(y)
    # With Δ = Δa + Δb + Δr, these are Δa·Δa + 2 Δa·Δb, and Δb·Δb + Δr·(2Δ − Δr).
    exact = _of_differences((xa, xa), (ya, ya)) + 2 * _of_differences((xa, xb), (ya, yb))
    small = [
        (_joined(b, r), _joined(b, 2 * whole - r)) for whole, b, r in ((x, xb, xr), (y, yb, yr))
    ]
    square = exact + _of_differences(small[0], small[1], product)
    share = 2**-22 * (2 + math.sqrt(x.shape[-1]))  # a longer sum is rounded more often
    noise = [share * (dot(b, b) + norm(w) * norm(r)) for w, b, r in ((x, xb, xr), (y, yb, yr))]
    # The root of mere noise would have a huge gradient, which would drown the others in a sum.
    return mx.where(square <= noise[0] + transposed(noise[1]), 0, square)


def _pieces(x: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """Multiples of 2⁻¹¹, small multiples of 2⁻²², and the rest, which carries the gradient."""
    constant = mx.stop_gradient(x)
    a = mx.round(constant * 2048) / 2048
    b = mx.round((constant - a) * 2048 * 2048) / 2048 / 2048
    return a, b, x - a - b


def _of_differences(
    x: Pair, y: Pair, multiply: Callable[[mx.array, mx.array], mx.array] = mx.matmul
) -> mx.array:
    """(u − u′) · (v − v′), for each row (u, v) of x and each row (u′, v′) of y."""
    mixed = multiply(_joined(*x), transposed(_joined(y[1], y[0])))
    return dot(*x) + transposed(dot(*y)) - mixed


def _joined(a: mx.array, b: mx.array) -> mx.array:
    return mx.concatenate([a, b], axis=-1)
