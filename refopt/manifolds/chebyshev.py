"""Calculus on curves over 0 ≤ t ≤ 1 that are known at a few times.

The polynomial through a smooth curve's values at the Chebyshev points follows the curve to nearly
all digits, and its derivative and integrals are weighted sums of those values.

Trefethen (2000), "Spectral Methods in MATLAB".
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from refopt.arrays import Array

DEGREE = 16


class Weights(NamedTuple):
    """Matrices that multiply the values f of a curve at the `times`.

    Attributes:
        times: From 0 to 1, closer together at the ends.
        derivative: Gives f′.
        sag: Gives the curve s with s″ = −f that is zero at both ends.
        first_slope: One row, which gives s′(0).
    """

    times: Array
    derivative: Array
    sag: Array
    first_slope: Array


@functools.cache
def weights() -> Weights:
    """The weights for polynomials of `DEGREE`."""
    points = chebyshev.chebpts2(DEGREE + 1)
    series = np.linalg.inv(chebyshev.chebvander(points, DEGREE))
    derivative = chebyshev.chebval(points, chebyshev.chebder(series, scl=2)).T
    integral = chebyshev.chebval(points, chebyshev.chebint(series, 2, lbnd=-1, scl=0.5)).T
    times = (points + 1) / 2
    return Weights(times, derivative, times[:, None] * integral[-1] - integral, integral[-1:])
