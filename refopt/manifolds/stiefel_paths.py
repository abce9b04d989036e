"""The shortest path between two frames, found as one pulls a string tight.

A path X(t) of frames is a geodesic if X″ = −X X′ᵀX′. So it is the straight line between its ends,
plus the sag that the load X X′ᵀX′ causes. Moving a path towards that sum shortens it, and the
search ends on a path that is shorter than all its neighbours. Paths have time as their first axis.
"""

from collections.abc import Callable

import numpy as np

from refopt.arrays import Array, ratio
from refopt.manifolds.chebyshev import weights
from refopt.manifolds.frames import nearest_frame, tie_breaker
from refopt.manifolds.matrices import frobenius

MOST_PULLS = 200
LONGEST_PULL = 0.5
MOST_MOMENTUM = 0.95
# Once no element is pulled further than this, the pulls so far tell how many more are needed.
NEARLY_TIGHT = 1e-5
# How far the first path is pushed sideways, so that it cannot balance between two shorter ones.
NUDGE = 1e-3
# A geodesic has been found if it ends this near its goal in every element.
LARGEST_MISS = 1e-3


def first_velocity(x: Array, y: Array, tangent: Callable[[Array, Array], Array]) -> Array:
    """X′(0) of the tight path from X to Y. `tangent` projects onto the tangent space."""
    times, derivative, sag, first_slope = weights()
    t = times.reshape(-1, *[1] * x.ndim)
    middle = nearest_frame(x + y + NUDGE * frobenius(y - x) * tangent(x, tie_breaker(x.shape)))
    path = nearest_frame(middle + np.abs(2 * t - 1) * (np.where(t < 0.5, x, y) - middle))
    line, move, pull, pulls, enough = x + t * (y - x), 0 * path, 0 * path, 0, MOST_PULLS
    while pulls < enough:
        velocity = _over_time(derivative, path)
        load = path @ (velocity.mT @ velocity)
        previous, pull = pull, tangent(path, line + _over_time(sag, load) - path)
        # Momentum helps where the pull fades slowly (Fletcher and Reeves), until it overshoots.
        fading = ratio(_dot(pull, pull), _dot(previous, previous), at_zero=0)
        momentum = np.where(_dot(pull, move) > 0, np.minimum(fading, MOST_MOMENTUM), 0)
        move = pull + momentum * tangent(path, move)
        move = move * LONGEST_PULL / np.maximum(np.max(frobenius(move), axis=0), LONGEST_PULL)
        path, pulls = nearest_frame(path + move), pulls + 1
        if not np.any(np.abs(pull) > NEARLY_TIGHT):
            enough = min(enough, 3 * pulls + 4)
    return tangent(x, y - x + _over_time(first_slope, load)[0])


def refuse_unjoined(count: int, is_square: bool) -> None:
    """Raise if no geodesic was found for `count` pairs of points."""
    if count:
        cause = "no path joins square matrices whose determinants differ in sign, and "
        raise ValueError(
            f"Stiefel found no geodesic for {count} pair(s) of points: "
            f"{cause if is_square else ''}both points must be on the manifold"
        )


def _dot(a: Array, b: Array) -> Array:
    return np.sum(a * b, axis=(0, -2, -1), keepdims=True)


def _over_time(matrix: Array, path: Array) -> Array:
    return (matrix @ path.reshape(len(path), -1)).reshape(len(matrix), *path.shape[1:])
