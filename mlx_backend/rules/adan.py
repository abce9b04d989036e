"""Adan, with bias correction and proximal decay folded into two rates and eps."""

from collections.abc import Sequence
from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Shared, declared
from mlx_backend.rules.coefficients import (
    average,
    bias_correction,
    shrinking,
)
from mlx_backend.rules.divisors import floored_root


@implements(refopt.Adan)
class AdanUpdate(Update):
    @staticmethod
    def coefficients(rule: refopt.Adan, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        beta1, beta2, beta3 = numbers.betas
        c1, c2, c3 = (bias_correction(beta, t) for beta in numbers.betas)
        weight, root = beta2.rest if rule.complement_weight else beta2.kept, mx.sqrt(c3)
        if rule.proximal_decay:
            keep = 1 / (1 + lr * numbers.weight_decay)
            lr = keep * lr
        else:
            keep = shrinking(lr * numbers.weight_decay)
        return {
            **average("beta1", beta1),
            "beta2": beta2.kept,
            **average("beta3", beta3),
            "change_in_average": mx.where(t > 1, beta2.rest, 0),
            "change_ahead": mx.where(t > 1, weight, 0),
            "keep": keep,
            "rate": lr * root / c1,
            "change_rate": lr * root * weight / c2,
            "eps": numbers.eps * root,
            "eps_root": numbers.eps_root * c3,
        }

    @staticmethod
    def update(
        rule: refopt.Adan, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        change = g - state["previous_grad"]
        state.put("previous_grad", g)
        ahead = g + coef.change_ahead * change
        m = state.put("exp_avg", coef.beta1 * state["exp_avg"] + coef.beta1_rest * g)
        v = coef.beta2 * state["exp_avg_diff"] + coef.change_in_average * change
        n = coef.beta3 * state["exp_avg_sq"] + coef.beta3_rest * ahead * ahead
        state.put("exp_avg_diff", v)
        state.put("exp_avg_sq", n)
        divisor = floored_root(n + coef.eps_root) + coef.eps
        return coef.keep * x - (coef.rate * m + coef.change_rate * v) / divisor


class Adan(RuleOptimizer):
    """`refopt.Adan` on MLX."""

    SPEC = refopt.Adan

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.001,
        betas: Sequence[Number] = (0.98, 0.92, 0.99),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        *,
        eps_root: Number = 0.0,
        proximal_decay: bool = True,
        complement_weight: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...
