"""AdEMAMix, with bias correction and alpha folded into two rates and eps."""

from collections.abc import Sequence
from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Decay, Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Shared, declared
from mlx_backend.rules.coefficients import (
    average,
    bias_correction,
    warmed_up,
    weight_decay,
)
from mlx_backend.rules.divisors import floored, floored_root


@implements(refopt.AdEMAMix)
class AdEMAMixUpdate(Update):
    @staticmethod
    def coefficients(rule: refopt.AdEMAMix, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        beta1, beta2, beta3 = numbers.betas
        alpha, slow_rest, root = numbers.alpha, beta3.rest, mx.sqrt(bias_correction(beta2, t))
        if rule.alpha_warmup:
            alpha = alpha * warmed_up(t, numbers.alpha_warmup)
        if rule.beta3_warmup:
            progress = warmed_up(t, numbers.beta3_warmup)
            memory = (1 - progress) * _memory(beta1) + progress * _memory(beta3)
            slow_rest = mx.where(progress < 1, -mx.expm1(-1 / floored(memory)), slow_rest)
        return {
            **weight_decay(rule, numbers, lr),
            **average("beta1", beta1),
            **average("beta2", beta2),
            "slow_rest": slow_rest,
            "rate": lr * root / bias_correction(beta1, t),
            "slow_rate": lr * root * alpha,
            "eps": numbers.eps * root,
        }

    @staticmethod
    def update(
        rule: refopt.AdEMAMix, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        m = state.put("exp_avg", coef.beta1 * state["exp_avg"] + coef.beta1_rest * g)
        v = state.put("exp_avg_sq", coef.beta2 * state["exp_avg_sq"] + coef.beta2_rest * g * g)
        # Only 1 − beta3 is used, since float32 keeps just three digits of it within beta3.
        slow = state["exp_avg_slow"]
        slow = state.put("exp_avg_slow", slow + coef.slow_rest * (g - slow))
        move = coef.rate * m + coef.slow_rate * slow
        return coef.keep * x - move / (floored_root(v) + coef.eps)


def _memory(beta: Decay) -> mx.array:
    """−1 / ln(beta), which is in proportion to the half-life."""
    is_zero = beta.rest == 1
    return mx.where(is_zero, 0, -1 / mx.log1p(-mx.where(is_zero, 0.5, beta.rest)))


class AdEMAMix(RuleOptimizer):
    """`refopt.AdEMAMix` on MLX."""

    SPEC = refopt.AdEMAMix

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.001,
        betas: Sequence[Number] = (0.9, 0.999, 0.9999),
        alpha: Number = 5.0,
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        *,
        alpha_warmup: Number | None = None,
        beta3_warmup: Number | None = None,
        **shared: Unpack[Shared],
    ) -> None: ...
