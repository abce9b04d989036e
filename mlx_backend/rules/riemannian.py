"""What the Riemannian rules share."""

from typing import Any

import mlx.core as mx

from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import scalar
from mlx_backend.manifolds import counterpart
from mlx_backend.state.fields import Moments
from refopt.rules.riemannian import RiemannianRule


def tangent_gradient(
    rule: RiemannianRule[Any], k: Coefficients, x: mx.array, g: mx.array
) -> tuple[mx.array, mx.array]:
    """The Riemannian gradient after weight decay, and its squared length at each point."""
    return counterpart(rule.manifold).gradient_and_square(x, _decayed(rule, k, x, g))


def followed(
    rule: RiemannianRule[Any], k: Coefficients, x: mx.array, g: mx.array, scale: mx.array
) -> mx.array:
    """The point after a step of `scale` times that gradient."""
    return counterpart(rule.manifold).follow(x, _decayed(rule, k, x, g), scale)


def _decayed(rule: RiemannianRule[Any], k: Coefficients, x: mx.array, g: mx.array) -> mx.array:
    return g + k.l2 * x if rule.weight_decay else g


def stabilized(
    rule: RiemannianRule[Any], state: Moments, x: mx.array, v: mx.array
) -> tuple[mx.array, mx.array]:
    """The point and the tangent, put back if this step is due. A graph cannot skip the work."""
    if not rule.stabilize:
        return x, v
    due = scalar(state.step % scalar(mx.array(rule.stabilize, mx.uint64)) == 0)
    new_x, new_v = counterpart(rule.manifold).stabilize(x, v)
    return mx.where(due, new_x, x), mx.where(due, new_v, v)


def stabilized_point(rule: RiemannianRule[Any], state: Moments, x: mx.array) -> mx.array:
    """The same for a rule without a tangent. What is not used is not computed."""
    return stabilized(rule, state, x, x)[0]
