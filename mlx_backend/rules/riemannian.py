"""What the Riemannian rules share."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update
from mlx_backend.kernels.workarounds import fusion_barrier, kernel_input
from mlx_backend.manifolds import Euclidean, LearnedCurvature, Manifold, counterpart
from mlx_backend.rules.coefficients import coupled_decay, with_l2
from refopt.rules.riemannian import RiemannianRule

OneManifold = Manifold | LearnedCurvature | refopt.Manifold
Manifolds = OneManifold | Mapping[str, OneManifold]
FLAT = Euclidean()


def shared_coefficients(rule: RiemannianRule[Any], numbers: Numbers) -> Scalars:
    """What the functions below read."""
    is_learned = isinstance(rule.manifold, refopt.LearnedCurvature)
    return coupled_decay(numbers) | ({"curvature": numbers.appended} if is_learned else {})


class RiemannianUpdate(Update):
    @staticmethod
    def projected(rule: RiemannianRule[Any], coef: Coefficients, x: mx.array) -> mx.array:
        return manifold_of(rule, coef).project(x)


def manifold_of(rule: RiemannianRule[Any], coef: Coefficients) -> Manifold:
    """The manifold of this step."""
    manifold = counterpart(rule.manifold)
    return manifold.with_curvature(coef.curvature) if hasattr(coef, "curvature") else manifold


def _decayed(rule: RiemannianRule[Any], coef: Coefficients, x: mx.array, g: mx.array) -> mx.array:
    manifold = manifold_of(rule, coef)
    decay = x if rule.plain_decay else manifold.decay_gradient(x)
    return with_l2(coef, decay, manifold.bounded_gradient(x, g))


def tangent_gradient(
    rule: RiemannianRule[Any], coef: Coefficients, x: mx.array, g: mx.array
) -> tuple[mx.array, mx.array]:
    """The Riemannian gradient after weight decay, and its squared length at each point."""
    return manifold_of(rule, coef).gradient_and_square(x, _decayed(rule, coef, x, g))


def followed(
    rule: RiemannianRule[Any], coef: Coefficients, x: mx.array, g: mx.array, scale: mx.array
) -> mx.array:
    """The point after a step of `scale` times that gradient."""
    return manifold_of(rule, coef).follow(x, _decayed(rule, coef, x, g), scale)


def stabilized(
    rule: RiemannianRule[Any], coef: Coefficients, state: Moments, x: mx.array, v: mx.array
) -> tuple[mx.array, mx.array]:
    """The point and the tangent, put back if this step is due. A graph cannot skip the work."""
    if not rule.stabilize:
        return x, v
    due = fusion_barrier(state.step % kernel_input(mx.array(rule.stabilize, mx.uint64)) == 0)
    new_x, new_v = manifold_of(rule, coef).stabilize(x, v)
    return mx.where(due, new_x, x), mx.where(due, new_v, v)


def stabilized_point(
    rule: RiemannianRule[Any], coef: Coefficients, state: Moments, x: mx.array
) -> mx.array:
    """The same for a rule without a tangent. What is not used is not computed."""
    return stabilized(rule, coef, state, x, x)[0]
