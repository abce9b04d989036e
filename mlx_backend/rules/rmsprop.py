"""RMSprop, with the places of eps and of the rate folded into coefficients."""

import mlx.core as mx

import refopt
from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import Scalar, average, literal
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.rules.weight_decay import decay_coefficients, with_l2
from mlx_backend.state.fields import Moments


class RMSprop(RuleOptimizer):
    """`refopt.RMSprop` on MLX. `RuleOptimizer` has the shared arguments."""

    SPEC = refopt.RMSprop

    @staticmethod
    def coefficients(rule: refopt.RMSprop, lr: mx.array, t: mx.array) -> dict[str, Scalar]:
        inside, outside = (lr, 1.0) if rule.lr_in_buffer and rule.momentum else (1.0, lr)
        return {
            **decay_coefficients(rule, lr),
            **average("alpha", rule.alpha),
            "eps": rule.eps,
            "momentum": rule.momentum,
            "gain": inside,
            "rate": outside,
        }

    @staticmethod
    def advance(
        rule: refopt.RMSprop, k: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g = with_l2(k, x, g)
        w = state.put("square_avg", k.alpha * state["square_avg"] + k.alpha_rest * g * g)
        if rule.centered:
            a = state.put("grad_avg", k.alpha * state["grad_avg"] + k.alpha_rest * g)
            w = mx.maximum(w - a * a, literal(0, w.dtype))
        divisor = mx.sqrt(w + k.eps) if rule.eps_inside_root else mx.sqrt(w) + k.eps
        if not rule.momentum:
            return k.keep * x - k.rate * g / divisor
        b = state.put("velocity", k.momentum * state["velocity"] + k.gain * g / divisor)
        return k.keep * x - k.rate * b
