"""Adam, with bias correction folded into the rate and eps."""

from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Pair, Shared, declared
from mlx_backend.rules.coefficients import (
    adam_coefficients,
    decayed_rate,
    weight_decay,
    with_l2,
)
from mlx_backend.rules.divisors import floored_root


@implements(refopt.Adam, refopt.AdamW)
class AdamUpdate(Update):
    @staticmethod
    def coefficients(rule: refopt.Adam, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        lr = decayed_rate(lr, numbers, t)
        adam = adam_coefficients(numbers, lr, t, rule.eps_hat, rule.bias_correction)
        return weight_decay(rule, numbers, lr) | adam

    @staticmethod
    def update(
        rule: refopt.Adam, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g = with_l2(coef, x, g)
        m = state.put("exp_avg", coef.beta1 * state["exp_avg"] + coef.beta1_rest * g)
        v = state.put("exp_avg_sq", coef.beta2 * state["exp_avg_sq"] + coef.beta2_rest * g * g)
        if rule.amsgrad and rule.max_after_correction:
            v = coef.c2 * state.put(
                "max_exp_avg_sq", mx.maximum(state["max_exp_avg_sq"], v / coef.c2)
            )
        elif rule.amsgrad:
            v = state.put("max_exp_avg_sq", mx.maximum(state["max_exp_avg_sq"], v))
        guard = mx.maximum if rule.eps_as_floor else mx.add
        return coef.keep * x - coef.rate * m / guard(floored_root(v), coef.eps)


class Adam(RuleOptimizer):
    """`refopt.Adam` on MLX."""

    SPEC = refopt.Adam

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.001,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-8,
        bias_correction: bool = True,
        *,
        weight_decay: Number = 0.0,
        amsgrad: bool = False,
        lr_decay: Number = 0.0,
        decoupled_decay: bool = False,
        eps_hat: bool = False,
        max_after_correction: bool = False,
        eps_as_floor: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...
