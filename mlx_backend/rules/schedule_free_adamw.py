"""Schedule-free AdamW. Its sum of weights is kept in a form that float32 does not wear down."""

from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, finite_part, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Pair, Shared, declared
from mlx_backend.rules.coefficients import (
    average,
    bias_correction,
    warmed_up,
)
from mlx_backend.rules.divisors import floored, floored_root


@implements(refopt.ScheduleFreeAdamW)
class ScheduleFreeAdamWUpdate(Update):
    @staticmethod
    def coefficients(
        rule: refopt.ScheduleFreeAdamW, numbers: Numbers, lr: mx.array, t: mx.array
    ) -> Scalars:
        beta1, beta2 = numbers.betas
        lr, root = lr * warmed_up(t, numbers.warmup_steps), mx.sqrt(bias_correction(beta2, t))
        return {
            **average("beta1", beta1),
            **average("beta2", beta2),
            "lr": lr,
            "rate": lr * root,
            "decay": lr * numbers.weight_decay,
            "eps": numbers.eps * root,
            "power": numbers.weight_lr_power,
            # (1 − 1 / t)^r − 1. In the first step it multiplies 0.
            "ageing": mx.expm1(numbers.r * mx.log1p(-1 / mx.maximum(t, 2))),
        }

    @staticmethod
    def update(
        rule: refopt.ScheduleFreeAdamW, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        c, y, z = 1 / _points_averaged(coef, state), finite_part(x), state["z"]
        v = state.put("exp_avg_sq", coef.beta2 * state["exp_avg_sq"] + coef.beta2_rest * g * g)
        move = coef.rate * g / (floored_root(v) + coef.eps) + coef.decay * y
        state.put("z", z - move)
        return x + (c * (z - y) - (coef.beta1_rest + coef.beta1 * c) * move)

    @staticmethod
    def point_to_evaluate(
        rule: refopt.ScheduleFreeAdamW, coef: Coefficients, x: mx.array, state: Moments
    ) -> mx.array:
        beyond = mx.where(coef.beta1 > 0, coef.beta1_rest / floored(coef.beta1), 0)
        return x + beyond * (finite_part(x) - state["z"])


def _points_averaged(coef: Coefficients, state: Moments) -> mx.array:
    """The new n. While the rate does not rise and r is 0, exactly 1 is added."""
    old, n = state["lr_max"], state["points_averaged"]
    new = state.put("lr_max", mx.maximum(old, coef.lr))
    rise = mx.where(old > 0, old / floored(new), 1)  # a power of 0 would have no derivative
    by_rate = mx.where((old > 0) | (coef.power == 0), mx.power(rise, coef.power), 0)
    n = mx.where(new > old, n * by_rate, n)
    return state.put("points_averaged", n + (1 + n * coef.ageing))


class ScheduleFreeAdamW(RuleOptimizer):
    """`refopt.ScheduleFreeAdamW` on MLX. Evaluate and ship its `evaluation_parameters`."""

    SPEC = refopt.ScheduleFreeAdamW

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.0025,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        warmup_steps: Number = 0.0,
        *,
        r: Number = 0.0,
        weight_lr_power: Number = 2.0,
        **shared: Unpack[Shared],
    ) -> None: ...
