"""Riemannian SGD."""

import mlx.core as mx

import refopt
from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import Scalar, scalar
from mlx_backend.manifolds import counterpart
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.rules.riemannian import followed, stabilized, stabilized_point, tangent_gradient
from mlx_backend.state.fields import Moments


class RiemannianSGD(RuleOptimizer):
    """`refopt.RiemannianSGD` on MLX. `RuleOptimizer` has the shared arguments."""

    SPEC = refopt.RiemannianSGD

    @staticmethod
    def coefficients(rule: refopt.RiemannianSGD, lr: mx.array, t: mx.array) -> dict[str, Scalar]:
        gain = mx.where(t > 1, scalar(1 - rule.dampening), 1) if rule.dampening else 1.0
        return {"l2": rule.weight_decay, "momentum": rule.momentum, "gain": gain, "rate": -lr}

    @staticmethod
    def advance(
        rule: refopt.RiemannianSGD, k: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        if not rule.momentum:
            return stabilized_point(rule, state, followed(rule, k, x, g, k.rate))
        manifold = counterpart(rule.manifold)
        r, _ = tangent_gradient(rule, k, x, g)
        b = k.momentum * state["velocity"] + k.gain * r
        if rule.nesterov:
            y, _ = manifold.move(x, r + k.momentum * b, k.rate)
            b = manifold.transport(x, y, b)
        else:
            y, b = manifold.move(x, b, k.rate)
        y, b = stabilized(rule, state, y, b)
        state.put("velocity", b)
        return y
