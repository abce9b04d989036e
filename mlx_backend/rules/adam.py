"""Adam, with bias correction folded into the rate and eps."""

import mlx.core as mx

import refopt
from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import Scalar, average, bias_correction, decayed_rate, scalar
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.rules.weight_decay import decay_coefficients, with_l2
from mlx_backend.state.fields import Moments


class Adam(RuleOptimizer):
    """`refopt.Adam` on MLX. `RuleOptimizer` has the shared arguments."""

    SPEC = refopt.Adam

    @staticmethod
    def coefficients(rule: refopt.Adam, lr: mx.array, t: mx.array) -> dict[str, Scalar]:
        lr = decayed_rate(lr, rule.lr_decay, t)
        return decay_coefficients(rule, lr) | adam_coefficients(
            lr, t, rule.betas, rule.eps, rule.eps_hat, rule.bias_correction
        )

    @staticmethod
    def advance(
        rule: refopt.Adam, k: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g = with_l2(k, x, g)
        m = state.put("exp_avg", k.beta1 * state["exp_avg"] + k.beta1_rest * g)
        v = state.put("exp_avg_sq", k.beta2 * state["exp_avg_sq"] + k.beta2_rest * g * g)
        if rule.amsgrad and rule.max_after_correction:
            v = k.c2 * state.put("max_exp_avg_sq", mx.maximum(state["max_exp_avg_sq"], v / k.c2))
        elif rule.amsgrad:
            v = state.put("max_exp_avg_sq", mx.maximum(state["max_exp_avg_sq"], v))
        return k.keep * x - k.rate * m / (mx.sqrt(v) + k.eps)


def adam_coefficients(
    lr: mx.array,
    t: mx.array,
    betas: tuple[float, float],
    eps: float,
    eps_hat: bool = False,
    corrected: bool = True,
) -> dict[str, Scalar]:
    """With these, lr · (m / c1) / (√(v / c2) + eps) is rate · m / (√v + eps)."""
    c1, c2 = (bias_correction(beta, t) if corrected else scalar(1) for beta in betas)
    root = mx.sqrt(c2)
    return {
        **average("beta1", betas[0]),
        **average("beta2", betas[1]),
        "c2": c2,
        "rate": lr / c1 * root,
        "eps": eps if eps_hat else scalar(eps) * root,
    }
