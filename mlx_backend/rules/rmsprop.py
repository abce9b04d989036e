"""RMSprop, with the places of eps and of the rate folded into coefficients."""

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
    accelerated,
    average,
    bias_correction,
    places_of_rate,
    velocity,
    weight_decay,
    with_l2,
)
from mlx_backend.rules.divisors import floored_root


@implements(refopt.RMSprop)
class RMSpropUpdate(Update):
    SWITCHES = ("momentum",)
    FIXED = ("initial_accumulator_value",)

    @staticmethod
    def coefficients(rule: refopt.RMSprop, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        inside, outside = places_of_rate(rule, numbers, lr)
        correction = (
            {"unbias": 1 / bias_correction(numbers.alpha, t)} if rule.bias_correction else {}
        )
        return {
            **weight_decay(rule, numbers, lr),
            **average("alpha", numbers.alpha),
            **velocity(numbers.momentum, inside, None),
            **correction,
            "eps": numbers.eps,
            "rate": outside,
        }

    @staticmethod
    def update(
        rule: refopt.RMSprop, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g = with_l2(coef, x, g)
        w = state.put("square_avg", coef.alpha * state["square_avg"] + coef.alpha_rest * g * g)
        if rule.centered:
            a = state.put("grad_avg", coef.alpha * state["grad_avg"] + coef.alpha_rest * g)
            w = mx.maximum(w - (coef.unbias * a if rule.bias_correction else a) * a, 0)
        if rule.bias_correction:
            w = coef.unbias * w
        guard = mx.maximum if rule.eps_as_floor else mx.add
        if rule.eps_inside_root:
            divisor = floored_root(guard(w, coef.eps))
        else:
            divisor = guard(floored_root(w), coef.eps)
        if not rule.momentum:
            return coef.keep * x - coef.rate * g / divisor
        b, d = accelerated(coef, state["velocity"], g / divisor)
        state.put("velocity", b)
        return coef.keep * x - coef.rate * d


class RMSprop(RuleOptimizer):
    """`refopt.RMSprop` on MLX."""

    SPEC = refopt.RMSprop

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.01,
        alpha: Number = 0.99,
        eps: Number = 1e-8,
        *,
        momentum: Number = 0.0,
        centered: bool = False,
        weight_decay: Number = 0.0,
        decoupled_decay: bool = False,
        eps_inside_root: bool = False,
        lr_in_buffer: bool = False,
        eps_as_floor: bool = False,
        bias_correction: bool = False,
        initial_accumulator_value: float = 0.0,
        **shared: Unpack[Shared],
    ) -> None: ...
