"""AdaBelief, with bias correction folded into the rate and eps."""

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
    weight_decay,
    with_l2,
)
from mlx_backend.rules.divisors import floored_root


@implements(refopt.AdaBelief)
class AdaBeliefUpdate(Update):
    @staticmethod
    def coefficients(
        rule: refopt.AdaBelief, numbers: Numbers, lr: mx.array, t: mx.array
    ) -> Scalars:
        eps_root = numbers.eps if rule.eps_root is None else numbers.eps_root
        adam = adam_coefficients(numbers, lr, t)
        return weight_decay(rule, numbers, lr) | adam | {"eps_root": eps_root}

    @staticmethod
    def update(
        rule: refopt.AdaBelief, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g, old = with_l2(coef, x, g), state["exp_avg"]
        m = state.put("exp_avg", coef.beta1 * old + coef.beta1_rest * g)
        surprise = coef.beta1 * (g - old)  # g − m, without the rounding error of m
        s = coef.beta2 * state["exp_avg_var"] + coef.beta2_rest * surprise * surprise
        s = state.put("exp_avg_var", s + coef.eps_root)
        return coef.keep * x - coef.rate * m / (floored_root(s) + coef.eps)


class AdaBelief(RuleOptimizer):
    """`refopt.AdaBelief` on MLX."""

    SPEC = refopt.AdaBelief

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.001,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-16,
        weight_decay: Number = 0.0,
        *,
        eps_root: Number | None = None,
        decoupled_decay: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...
