"""Lion."""

import mlx.core as mx

import refopt
from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import Scalar, average
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.rules.weight_decay import decay_coefficients
from mlx_backend.state.fields import Moments


class Lion(RuleOptimizer):
    """`refopt.Lion` on MLX. `RuleOptimizer` has the shared arguments."""

    SPEC = refopt.Lion
    VECTORIZABLE = True

    @staticmethod
    def coefficients(rule: refopt.Lion, lr: mx.array, t: mx.array) -> dict[str, Scalar]:
        beta1, beta2 = rule.betas
        averages = average("beta1", beta1) | average("beta2", beta2)
        return decay_coefficients(rule, lr) | averages | {"rate": lr, "zero": 0.0}

    @staticmethod
    def advance(
        rule: refopt.Lion, k: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        old = state["exp_avg"]
        state.put("exp_avg", k.beta2 * old + k.beta2_rest * g)
        c = state.stage(k.beta1 * old + k.beta1_rest * g)
        # Unlike `mx.sign`, this has no branch for a CPU to mispredict.
        sign = (c > k.zero).astype(mx.int32) - (c < k.zero).astype(mx.int32)
        return k.keep * x - k.rate * state.stage(sign.astype(x.dtype))
