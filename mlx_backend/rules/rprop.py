"""Rprop. Signs are compared, since the product of two small gradients would underflow."""

from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.signatures import Pair, Shared, declared


@implements(refopt.Rprop)
class RpropUpdate(Update):
    @staticmethod
    def coefficients(rule: refopt.Rprop, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        (shrink, grow), (smallest, largest) = numbers.etas, numbers.step_sizes
        return {
            "rate": lr,
            "shrink": shrink,
            "grow": grow,
            "smallest": smallest,
            "largest": largest,
        }

    @staticmethod
    def start(rule: refopt.Rprop, coef: Coefficients, x: mx.array) -> dict[str, mx.array]:
        return {"step_size": coef.rate}

    @staticmethod
    def update(
        rule: refopt.Rprop, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        sign = mx.sign(g)
        agreement = sign * state["prev"]
        flips = agreement < 0
        s = state["step_size"] * mx.where(flips, coef.shrink, mx.where(agreement > 0, coef.grow, 1))
        # `mx.clip` is slower, as it looks for NaNs.
        s = mx.where(s < coef.smallest, coef.smallest, s)
        s = state.put("step_size", mx.where(s > coef.largest, coef.largest, s))
        state.put("prev", mx.where(flips, 0, g))
        return x - s * mx.where(flips, 0, sign)


class Rprop(RuleOptimizer):
    """`refopt.Rprop` on MLX."""

    SPEC = refopt.Rprop

    @declared
    def __init__(
        self,
        learning_rate: float | mx.array = 0.01,
        etas: Pair = (0.5, 1.2),
        step_sizes: Pair = (1e-6, 50.0),
        **shared: Unpack[Shared],
    ) -> None: ...
