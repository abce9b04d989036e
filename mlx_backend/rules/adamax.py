"""Adamax, with bias correction folded into the rate."""

from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Pair, Shared, declared
from mlx_backend.rules.coefficients import average, bias_correction, weight_decay, with_l2
from mlx_backend.rules.divisors import LEAST_DIVISOR


@implements(refopt.Adamax)
class AdamaxUpdate(Update):
    @staticmethod
    def coefficients(rule: refopt.Adamax, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        beta1, beta2 = numbers.betas
        floor = mx.where(numbers.eps < LEAST_DIVISOR, LEAST_DIVISOR, 0.0)
        return {
            **weight_decay(rule, numbers, lr),
            **average("beta1", beta1),
            "beta2": beta2.kept,
            "eps_inside": 0.0 if rule.eps_outside_max else numbers.eps,
            "eps_outside": numbers.eps + floor if rule.eps_outside_max else floor,
            "rate": lr / bias_correction(beta1, t) if rule.bias_correction else lr,
        }

    @staticmethod
    def update(
        rule: refopt.Adamax, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g = with_l2(coef, x, g)
        m = state.put("exp_avg", coef.beta1 * state["exp_avg"] + coef.beta1_rest * g)
        u = state.put(
            "exp_inf", mx.maximum(coef.beta2 * state["exp_inf"], mx.abs(g) + coef.eps_inside)
        )
        return coef.keep * x - coef.rate * m / (u + coef.eps_outside)


class Adamax(RuleOptimizer):
    """`refopt.Adamax` on MLX."""

    SPEC = refopt.Adamax

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.002,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-8,
        *,
        weight_decay: Number = 0.0,
        bias_correction: bool = True,
        decoupled_decay: bool = False,
        eps_outside_max: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...
