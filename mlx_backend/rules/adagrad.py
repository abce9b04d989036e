"""Adagrad."""

from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Shared, declared
from mlx_backend.rules.coefficients import decayed_rate, weight_decay, with_l2
from mlx_backend.rules.divisors import floored_root


@implements(refopt.Adagrad)
class AdagradUpdate(Update):
    FIXED = ("initial_accumulator_value",)

    @staticmethod
    def coefficients(rule: refopt.Adagrad, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        lr = decayed_rate(lr, numbers, t)
        return weight_decay(rule, numbers, lr) | {"eps": numbers.eps, "rate": lr}

    @staticmethod
    def update(
        rule: refopt.Adagrad, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g = with_l2(coef, x, g)
        s = state.put("sum", state["sum"] + g * g)
        divisor = floored_root(s + coef.eps) if rule.eps_inside_root else floored_root(s) + coef.eps
        return coef.keep * x - coef.rate * g / divisor


class Adagrad(RuleOptimizer):
    """`refopt.Adagrad` on MLX."""

    SPEC = refopt.Adagrad

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.01,
        eps: Number = 1e-10,
        *,
        lr_decay: Number = 0.0,
        initial_accumulator_value: float = 0.0,
        weight_decay: Number = 0.0,
        decoupled_decay: bool = False,
        eps_inside_root: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...
