"""Riemannian Adam. The step is a multiple of the momentum, which `Manifold.move` makes use of."""

from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Pair, Shared, declared
from mlx_backend.rules.coefficients import adam_coefficients, decayed_rate
from mlx_backend.rules.divisors import floored_root
from mlx_backend.rules.riemannian import (
    FLAT,
    Manifolds,
    RiemannianUpdate,
    manifold_of,
    shared_coefficients,
    stabilized,
    tangent_gradient,
)


@implements(refopt.RiemannianAdam)
class RiemannianAdamUpdate(RiemannianUpdate):
    @staticmethod
    def coefficients(
        rule: refopt.RiemannianAdam, numbers: Numbers, lr: mx.array, t: mx.array
    ) -> Scalars:
        adam = adam_coefficients(numbers, decayed_rate(lr, numbers, t), t, rule.eps_hat)
        return adam | shared_coefficients(rule, numbers)

    @staticmethod
    def update(
        rule: refopt.RiemannianAdam, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        manifold = manifold_of(rule, coef)
        r, square = tangent_gradient(rule, coef, x, g)
        m = coef.beta1 * state["exp_avg"] + coef.beta1_rest * r
        v = state.put("exp_avg_sq", coef.beta2 * state["exp_avg_sq"] + coef.beta2_rest * square)
        if rule.amsgrad:
            v = state.put("max_exp_avg_sq", mx.maximum(state["max_exp_avg_sq"], v))
        scale = -coef.rate / (floored_root(v) + coef.eps)
        x, m = stabilized(rule, coef, state, *manifold.move(x, m, scale))
        state.put("exp_avg", m)
        return x


class RiemannianAdam(RuleOptimizer):
    """`refopt.RiemannianAdam` on MLX."""

    SPEC = refopt.RiemannianAdam

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.001,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-8,
        *,
        manifold: Manifolds = FLAT,
        weight_decay: Number = 0.0,
        stabilize: int | None = None,
        plain_decay: bool = False,
        amsgrad: bool = False,
        lr_decay: Number = 0.0,
        eps_hat: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...
