"""AdaDelta."""

from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Shared, declared
from mlx_backend.rules.coefficients import average, weight_decay, with_l2
from mlx_backend.rules.divisors import floored_square


@implements(refopt.AdaDelta)
class AdaDeltaUpdate(Update):
    @staticmethod
    def coefficients(rule: refopt.AdaDelta, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        return (
            weight_decay(rule, numbers, lr)
            | average("rho", numbers.rho)
            | {"eps": numbers.eps, "rate": lr}
        )

    @staticmethod
    def update(
        rule: refopt.AdaDelta, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g, u = with_l2(coef, x, g), state["acc_delta"]
        square = coef.rho_rest * g * g
        v = state.put("square_avg", coef.rho * state["square_avg"] + square)
        gain = (u + coef.eps) / floored_square(v + coef.eps)
        state.put("acc_delta", coef.rho * u + square * gain)
        return coef.keep * x - coef.rate * g * mx.sqrt(gain)


class AdaDelta(RuleOptimizer):
    """`refopt.AdaDelta` on MLX."""

    SPEC = refopt.AdaDelta

    @declared
    def __init__(
        self,
        learning_rate: Number = 1.0,
        rho: Number = 0.9,
        eps: Number = 1e-6,
        *,
        weight_decay: Number = 0.0,
        decoupled_decay: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...
