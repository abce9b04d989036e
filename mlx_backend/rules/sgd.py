"""SGD, with dampening and the place of the rate folded into coefficients."""

import mlx.core as mx

import refopt
from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import Scalar, scalar
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.rules.weight_decay import decay_coefficients, with_l2
from mlx_backend.state.fields import Moments


class SGD(RuleOptimizer):
    """`refopt.SGD` on MLX. `RuleOptimizer` has the shared arguments."""

    SPEC = refopt.SGD
    VECTORIZABLE = True

    @staticmethod
    def coefficients(rule: refopt.SGD, lr: mx.array, t: mx.array) -> dict[str, Scalar]:
        inside, outside = (lr, 1.0) if rule.lr_in_buffer and rule.momentum else (1.0, lr)
        gain: Scalar = inside
        if rule.dampening:
            gain = mx.where((t > 1) | rule.damp_first_step, scalar(1 - rule.dampening), 1) * inside
        return decay_coefficients(rule, lr) | {
            "momentum": rule.momentum,
            "gain": gain,
            "lookahead": gain if rule.damp_lookahead else inside,
            "rate": outside,
        }

    @staticmethod
    def advance(
        rule: refopt.SGD, k: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        d = g = with_l2(k, x, g)
        if rule.momentum:
            b = state.put("velocity", k.momentum * state["velocity"] + k.gain * g)
            d = k.lookahead * g + k.momentum * b if rule.nesterov else b
        return k.keep * x - k.rate * d
