"""Riemannian Adagrad."""

import mlx.core as mx

import refopt
from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import Scalar, decayed_rate
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.rules.riemannian import followed, stabilized_point, tangent_gradient
from mlx_backend.state.fields import Moments


class RiemannianAdagrad(RuleOptimizer):
    """`refopt.RiemannianAdagrad` on MLX. `RuleOptimizer` has the shared arguments."""

    SPEC = refopt.RiemannianAdagrad

    @staticmethod
    def coefficients(
        rule: refopt.RiemannianAdagrad, lr: mx.array, t: mx.array
    ) -> dict[str, Scalar]:
        return {
            "l2": rule.weight_decay,
            "eps": rule.eps,
            "rate": -decayed_rate(lr, rule.lr_decay, t),
        }

    @staticmethod
    def advance(
        rule: refopt.RiemannianAdagrad, k: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        _, square = tangent_gradient(rule, k, x, g)
        s = state.put("sum", state["sum"] + square)
        y = followed(rule, k, x, g, k.rate / (mx.sqrt(s) + k.eps))
        return stabilized_point(rule, state, y)
