"""Adamax, with bias correction folded into the rate."""

import mlx.core as mx

import refopt
from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import Scalar, average, bias_correction
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.rules.weight_decay import decay_coefficients, with_l2
from mlx_backend.state.fields import Moments


class Adamax(RuleOptimizer):
    """`refopt.Adamax` on MLX. `RuleOptimizer` has the shared arguments."""

    SPEC = refopt.Adamax

    @staticmethod
    def coefficients(rule: refopt.Adamax, lr: mx.array, t: mx.array) -> dict[str, Scalar]:
        beta1, beta2 = rule.betas
        return {
            **decay_coefficients(rule, lr),
            **average("beta1", beta1),
            "beta2": beta2,
            "eps_inside": 0.0 if rule.eps_outside_max else rule.eps,
            "eps_outside": rule.eps if rule.eps_outside_max else 0.0,
            "rate": lr / bias_correction(beta1, t) if rule.bias_correction else lr,
        }

    @staticmethod
    def advance(
        rule: refopt.Adamax, k: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g = with_l2(k, x, g)
        m = state.put("exp_avg", k.beta1 * state["exp_avg"] + k.beta1_rest * g)
        u = state.put("exp_inf", mx.maximum(k.beta2 * state["exp_inf"], mx.abs(g) + k.eps_inside))
        return k.keep * x - k.rate * m / (u + k.eps_outside)
