"""AdaDelta."""

import mlx.core as mx

import refopt
from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import Scalar, average
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.rules.weight_decay import decay_coefficients, with_l2
from mlx_backend.state.fields import Moments


class AdaDelta(RuleOptimizer):
    """`refopt.AdaDelta` on MLX. `RuleOptimizer` has the shared arguments."""

    SPEC = refopt.AdaDelta

    @staticmethod
    def coefficients(rule: refopt.AdaDelta, lr: mx.array, t: mx.array) -> dict[str, Scalar]:
        return (
            decay_coefficients(rule, lr) | average("rho", rule.rho) | {"eps": rule.eps, "rate": lr}
        )

    @staticmethod
    def advance(
        rule: refopt.AdaDelta, k: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g, u = with_l2(k, x, g), state["acc_delta"]
        square = k.rho_rest * g * g
        v = state.put("square_avg", k.rho * state["square_avg"] + square)
        gain = (u + k.eps) / (v + k.eps)
        state.put("acc_delta", k.rho * u + square * gain)
        return k.keep * x - k.rate * g * mx.sqrt(gain)
