"""Riemannian Adam. The step is a multiple of the momentum, which `Manifold.move` makes use of."""

import mlx.core as mx

import refopt
from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import Scalar, decayed_rate
from mlx_backend.manifolds import counterpart
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.rules.adam import adam_coefficients
from mlx_backend.rules.riemannian import stabilized, tangent_gradient
from mlx_backend.state.fields import Moments


class RiemannianAdam(RuleOptimizer):
    """`refopt.RiemannianAdam` on MLX. `RuleOptimizer` has the shared arguments."""

    SPEC = refopt.RiemannianAdam

    @staticmethod
    def coefficients(rule: refopt.RiemannianAdam, lr: mx.array, t: mx.array) -> dict[str, Scalar]:
        lr = decayed_rate(lr, rule.lr_decay, t)
        adam = adam_coefficients(lr, t, rule.betas, rule.eps, rule.eps_hat)
        return adam | {"l2": rule.weight_decay}

    @staticmethod
    def advance(
        rule: refopt.RiemannianAdam, k: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        manifold = counterpart(rule.manifold)
        r, square = tangent_gradient(rule, k, x, g)
        m = k.beta1 * state["exp_avg"] + k.beta1_rest * r
        v = state.put("exp_avg_sq", k.beta2 * state["exp_avg_sq"] + k.beta2_rest * square)
        if rule.amsgrad:
            v = state.put("max_exp_avg_sq", mx.maximum(state["max_exp_avg_sq"], v))
        x, m = stabilized(rule, state, *manifold.move(x, m, -k.rate / (mx.sqrt(v) + k.eps)))
        state.put("exp_avg", m)
        return x
