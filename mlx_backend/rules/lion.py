"""Lion."""

from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Pair, Shared, declared
from mlx_backend.rules.coefficients import average, weight_decay


@implements(refopt.Lion)
class LionUpdate(Update):
    @staticmethod
    def coefficients(rule: refopt.Lion, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        beta1, beta2 = numbers.betas
        averages = average("beta1", beta1) | average("beta2", beta2)
        return weight_decay(rule, numbers, lr) | averages | {"rate": lr}

    @staticmethod
    def update(
        rule: refopt.Lion, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        old = state["exp_avg"]
        state.put("exp_avg", coef.beta2 * old + coef.beta2_rest * g)
        return coef.keep * x - coef.rate * mx.sign(coef.beta1 * old + coef.beta1_rest * g)


class Lion(RuleOptimizer):
    """`refopt.Lion` on MLX."""

    SPEC = refopt.Lion

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.0001,
        betas: Pair = (0.9, 0.99),
        weight_decay: Number = 0.0,
        **shared: Unpack[Shared],
    ) -> None: ...
