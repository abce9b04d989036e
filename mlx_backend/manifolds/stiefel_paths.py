"""The shortest path between two frames. `refopt.manifolds.stiefel_paths` explains the search."""

import mlx.core as mx

from mlx_backend.kernels.workarounds import kernel_input, try_eval
from mlx_backend.manifolds.frames import inner_products, nearest_frame, polished
from mlx_backend.manifolds.matrices import frobenius, product, sym
from mlx_backend.manifolds.vectors import ratio
from refopt.arrays import Array
from refopt.manifolds.chebyshev import weights
from refopt.manifolds.frames import tie_breaker
from refopt.manifolds.stiefel_paths import (
    LONGEST_PULL,
    MOST_MOMENTUM,
    MOST_PULLS,
    NEARLY_TIGHT,
    NUDGE,
)


def first_velocity(x: mx.array, y: mx.array) -> mx.array:
    """X′(0) of the tight path from X to Y. Its derivatives converge along with it.

    Where values can be read, the search ends early. Elsewhere it makes all `MOST_PULLS` pulls.
    """
    times, derivative, sag, first_slope = weights()
    t = mx.array(times, x.dtype).reshape(-1, *[1] * x.ndim)
    chord = t * (y - x)
    path = x + chord + mx.stop_gradient(_first_path(x, y, t) - x - chord)
    move = pull = mx.zeros_like(path)
    pulls, enough, longest = 0, MOST_PULLS, kernel_input(LONGEST_PULL)
    while pulls < enough:
        travelled = path - x
        velocity = _over_time(derivative, travelled)
        load = product(path, inner_products(velocity, velocity))
        previous, pull = pull, _tangent(path, chord + _over_time(sag, load) - travelled)
        fading = ratio(_dot(pull, pull), _dot(previous, previous), 0)
        momentum = mx.where(_dot(pull, move) > 0, mx.minimum(fading, MOST_MOMENTUM), 0)
        move = pull + momentum * _tangent(path, move)
        move = move * (longest / mx.maximum(frobenius(mx.stop_gradient(move)).max(0), longest))
        path, pulls = polished(polished(path + move)), pulls + 1
        if try_eval(is_slack := (mx.abs(pull) > NEARLY_TIGHT).any()) and not is_slack:
            enough = min(enough, 2 * pulls + 4)
    return _tangent(x, y - x + _over_time(first_slope, load)[0])


def _first_path(x: mx.array, y: mx.array, t: mx.array) -> mx.array:
    sideways = _tangent(x, mx.array(tie_breaker(x.shape), x.dtype))
    middle = nearest_frame(x + y + NUDGE * frobenius(y - x) * sideways)
    return nearest_frame(middle + mx.abs(2 * t - 1) * (mx.where(t < 0.5, x, y) - middle))


def _tangent(x: mx.array, u: mx.array) -> mx.array:
    return u - product(x, sym(inner_products(x, u)))


def _dot(a: mx.array, b: mx.array) -> mx.array:
    """It only steers the search, so it has no gradient."""
    return mx.stop_gradient(a * b).sum((0, -2, -1), keepdims=True)


def _over_time(matrix: Array, path: mx.array) -> mx.array:
    sums = product(mx.array(matrix, path.dtype), path.flatten(1))
    return sums.reshape(len(matrix), *path.shape[1:])
