"""What Stiefel and Grassmann share, by matrix products alone. A frame has orthonormal columns."""

import math

import mlx.core as mx
import numpy as np

from mlx_backend.kernels.sums import column_products
from mlx_backend.kernels.workarounds import kernel_input, minus_product
from mlx_backend.manifolds.matrices import (
    expm,
    frobenius,
    identity_like,
    largest,
    product,
    transposed,
)
from mlx_backend.manifolds.vectors import per_point
from refopt.manifolds.frames import tie_breaker

# At this length, float32's rounding already turns the end of a geodesic by a hundredth of a radian.
LONGEST_TANGENT = 1e5


def inner_products(a: mx.array, b: mx.array) -> mx.array:
    """AᵀB, to float32's accuracy on every device."""
    return column_products(a, b, product)


def outside(x: mx.array, a: mx.array) -> mx.array:
    """The part of A that is orthogonal to the columns of the frame X."""
    return a - product(x, inner_products(x, a))


def nearest_frame(a: mx.array) -> mx.array:
    """The polar factor of a tall matrix, filled up as `refopt`'s is where A lacks rank.

    A singular value below about 1e-6 of the Frobenius norm counts as zero.
    """
    identity = np.eye(a.shape[-2], a.shape[-1])
    known = _unit_singular_values(mx.where(largest(a) == 0, mx.array(identity, a.dtype), a))
    for _ in range(6):
        # σ ← σ³ (5 − 3σ²) / 2 takes back to 0 what rounding alone has raised, and leaves 1 at 1.
        gram = inner_products(known, known)
        known = product(known, 2.5 * gram - 1.5 * product(gram, gram))
    spare = outside(known, mx.array(identity + tie_breaker(a.shape), a.dtype))
    filled = known + spare - product(spare, inner_products(known, known))
    has_full_rank = largest(_excess(known)) < 1e-5
    return polished(mx.where(has_full_rank, known, _unit_singular_values(filled)))


def polar_retraction(x: mx.array, u: mx.array, max_step: float) -> mx.array:
    """The polar factor of X + U, for a tangent U, which is first shortened to `max_step`."""
    limit = kernel_input(max_step)
    y = x + u * per_point(limit / mx.maximum(frobenius(u), limit))
    # The eigenvalues of YᵀY = I + UᵀU lie between 1 and `bound`. Iterating on it, p × p,
    # finds its inverse root.
    gram, identity = column_products(y, y), identity_like(y)
    bound = per_point(1 + frobenius(gram - identity))
    gram, inverse_root = gram / bound, identity * per_point(mx.rsqrt(bound))
    for a, b in _newton_schulz(1 / math.hypot(1, max_step)):
        factor = kernel_input(a) * identity - kernel_input(b) * gram
        gram, inverse_root = factor @ gram @ factor, inverse_root @ factor
    return polished(y @ inverse_root)


def geodesic(x: mx.array, turn: mx.array, tilt: mx.array) -> mx.array:
    """Stiefel's exp(X, XA + K), for a skew `turn` A and a `tilt` K that is orthogonal to X.

    That is expm(2XAXᵀ + KXᵀ − XKᵀ) X expm(−A). With K = BT + E, the first factor keeps the span of
    [X B E], so a small matrix can stand for it. An orthonormal B keeps that matrix skew, and so
    accurate for long tangents. E is nearly zero, but carries the derivatives that leave B's span.
    """
    basis = outside(x, _unit_singular_values(mx.stop_gradient(tilt)))
    along = mx.stop_gradient(inner_products(basis, tilt))
    others = mx.concatenate([basis, tilt - product(basis, along)], axis=-1)
    identity, p = mx.broadcast_to(identity_like(turn), turn.shape), x.shape[-1]
    first = mx.concatenate([2 * turn, along, identity], axis=-2)
    rest = mx.pad(-inner_products(tilt, others), [(0, 0)] * (x.ndim - 2) + [(0, 2 * p), (0, 0)])
    flow = expm(mx.concatenate([first, rest], axis=-1))[..., :p]
    y = product(mx.concatenate([x, others], axis=-1), product(flow, expm(-turn)))
    for _ in range(3):
        y = polished(y)
    return mx.where(frobenius(turn) + frobenius(tilt) <= LONGEST_TANGENT, y, math.nan)


def polished(x: mx.array) -> mx.array:
    """One classic Newton–Schulz step, which squares the distance from the nearest frame."""
    if x.shape[-2] < x.shape[-1]:
        return transposed(polished(transposed(x)))
    return minus_product(x, x, _excess(x) / 2)


def is_frame(x: mx.array, slack: float) -> mx.array:
    """For each matrix, whether its columns are orthonormal, or its rows if it is wide."""
    tall = x if x.shape[-2] >= x.shape[-1] else transposed(x)
    return mx.all(mx.abs(_excess(tall)) <= slack, axis=(-2, -1))


def _unit_singular_values(a: mx.array) -> mx.array:
    """A with its singular values near 1, except those below 1e-6 of its norm, which only grow."""
    top = largest(a)
    a = a / mx.where(top == 0, 1, top)
    a = a / mx.where(top == 0, 1, frobenius(a))
    for linear, cubic in _newton_schulz(1e-6, boldest=1.4):
        a = kernel_input(linear) * a - kernel_input(cubic) * product(a, inner_products(a, a))
    return a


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


def _excess(x: mx.array) -> mx.array:
    """XᵀX − I"""
    return inner_products(x, x) - identity_like(x)
