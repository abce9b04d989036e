"""What the Riemannian rules share."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx

import refopt
from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.workarounds import fusion_barrier, kernel_input
from mlx_backend.manifolds import Euclidean, Manifold, counterpart
from mlx_backend.rules.coefficients import with_l2
from mlx_backend.state.moments import Moments
from refopt.rules.riemannian import RiemannianRule

Manifolds = Manifold | refopt.Manifold | Mapping[str, Manifold | refopt.Manifold]
FLAT = Euclidean()


def tangent_gradient(
    rule: RiemannianRule[Any], coef: Coefficients, x: mx.array, g: mx.array
) -> tuple[mx.array, mx.array]:
    """The Riemannian gradient after weight decay, and its squared length at each point."""
    return counterpart(rule.manifold).gradient_and_square(x, with_l2(coef, x, g))


def followed(
    rule: RiemannianRule[Any], coef: Coefficients, x: mx.array, g: mx.array, scale: mx.array
) -> mx.array:
    """The point after a step of `scale` times that gradient."""
    return counterpart(rule.manifold).follow(x, with_l2(coef, x, g), scale)


def stabilized(
    rule: RiemannianRule[Any], state: Moments, x: mx.array, v: mx.array
) -> tuple[mx.array, mx.array]:
    """The point and the tangent, put back if this step is due. A graph cannot skip the work."""
    if not rule.stabilize:
        return x, v
    due = fusion_barrier(state.step % kernel_input(mx.array(rule.stabilize, mx.uint64)) == 0)
    new_x, new_v = counterpart(rule.manifold).stabilize(x, v)
    return mx.where(due, new_x, x), mx.where(due, new_v, v)


def stabilized_point(rule: RiemannianRule[Any], state: Moments, x: mx.array) -> mx.array:
    """The same for a rule without a tangent. What is not used is not computed."""
    return stabilized(rule, state, x, x)[0]
