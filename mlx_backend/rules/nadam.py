"""NAdam, with both bias corrections folded into one weight for m and one for g."""

import math
from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Decay, Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Pair, Shared, declared
from mlx_backend.rules.coefficients import (
    average,
    bias_correction,
    weight_decay,
    with_l2,
)
from mlx_backend.rules.divisors import floored_root
from refopt.rules.nadam import WARM_UP_BASE


@implements(refopt.NAdam)
class NAdamUpdate(Update):
    @staticmethod
    def coefficients(rule: refopt.NAdam, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        beta1, beta2 = numbers.betas
        root = mx.sqrt(bias_correction(beta2, t))
        mu, mu_next = _mu(rule, numbers, t), _mu(rule, numbers, t + 1)
        of_m, of_g = lr * root * mu_next.kept, lr * root * mu.rest
        if rule.momentum_decay is None:
            of_m, of_g = of_m / bias_correction(beta1, t + 1), of_g / bias_correction(beta1, t)
        return {
            **weight_decay(rule, numbers, lr),
            **average("beta1", beta1),
            **average("beta2", beta2),
            "mu": mu.kept,
            "mu_next": mu_next.kept,
            "of_m": of_m,
            "of_g": of_g,
            "eps": numbers.eps * root,
        }

    @staticmethod
    def update(
        rule: refopt.NAdam, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g, of_m, of_g = with_l2(coef, x, g), coef.of_m, coef.of_g
        if rule.momentum_decay is not None:
            p = state.put("mu_product", state["mu_product"] * coef.mu)
            of_m, of_g = of_m / (1 - p * coef.mu_next), of_g / (1 - p)
        m = state.put("exp_avg", coef.beta1 * state["exp_avg"] + coef.beta1_rest * g)
        v = state.put("exp_avg_sq", coef.beta2 * state["exp_avg_sq"] + coef.beta2_rest * g * g)
        return coef.keep * x - (of_m * m + of_g * g) / (floored_root(v) + coef.eps)


class NAdam(RuleOptimizer):
    """`refopt.NAdam` on MLX."""

    SPEC = refopt.NAdam

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.002,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        momentum_decay: Number | None = 0.004,
        *,
        decoupled_decay: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...


def _mu(rule: refopt.NAdam, numbers: Numbers, t: mx.array) -> Decay:
    beta = numbers.betas[0]
    if rule.momentum_decay is None:
        return beta
    held_back = beta.kept / 2 * mx.exp(t * numbers.momentum_decay * math.log(WARM_UP_BASE))
    return Decay(beta.kept - held_back, beta.rest + held_back)
