"""Adagrad."""

import mlx.core as mx

import refopt
from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import Scalar, decayed_rate
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.rules.weight_decay import decay_coefficients, with_l2
from mlx_backend.state.fields import Moments


class Adagrad(RuleOptimizer):
    """`refopt.Adagrad` on MLX. `RuleOptimizer` has the shared arguments."""

    SPEC = refopt.Adagrad

    @staticmethod
    def coefficients(rule: refopt.Adagrad, lr: mx.array, t: mx.array) -> dict[str, Scalar]:
        lr = decayed_rate(lr, rule.lr_decay, t)
        return decay_coefficients(rule, lr) | {"eps": rule.eps, "rate": lr}

    @staticmethod
    def advance(
        rule: refopt.Adagrad, k: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g = with_l2(k, x, g)
        s = state.put("sum", state["sum"] + g * g)
        divisor = mx.sqrt(s + k.eps) if rule.eps_inside_root else mx.sqrt(s) + k.eps
        return k.keep * x - k.rate * g / divisor
