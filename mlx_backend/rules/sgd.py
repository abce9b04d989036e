"""SGD, with dampening and the place of the rate folded into coefficients."""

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
    places_of_rate,
    velocity,
    weight_decay,
    with_l2,
)


@implements(refopt.SGD)
class SGDUpdate(Update):
    SWITCHES = ("momentum",)

    @staticmethod
    def coefficients(rule: refopt.SGD, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        inside, outside = places_of_rate(rule, numbers, lr)
        kept = numbers.dampening.rest
        gain = (kept if rule.damp_first_step else mx.where(t > 1, kept, 1)) * inside
        lookahead = gain if rule.damp_lookahead else inside
        return {
            **weight_decay(rule, numbers, lr),
            **velocity(numbers.momentum, gain, lookahead if rule.nesterov else None),
            "rate": outside,
        }

    @staticmethod
    def update(
        rule: refopt.SGD, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        d = g = with_l2(coef, x, g)
        if rule.momentum:
            b, d = accelerated(coef, state["velocity"], g)
            state.put("velocity", b)
        return coef.keep * x - coef.rate * d


class SGD(RuleOptimizer):
    """`refopt.SGD` on MLX."""

    SPEC = refopt.SGD

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.001,
        momentum: Number = 0.0,
        weight_decay: Number = 0.0,
        dampening: Number = 0.0,
        nesterov: bool = False,
        *,
        decoupled_decay: bool = False,
        damp_first_step: bool = False,
        damp_lookahead: bool = False,
        lr_in_buffer: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...
