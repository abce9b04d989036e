"""Prodigy. One pass over the tree measures, and a second one steps."""

from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, finite_part, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Pair, Shared, declared
from mlx_backend.rules.coefficients import (
    average,
    bias_correction,
    weight_decay,
    with_l2,
)
from mlx_backend.rules.divisors import floored_root


@implements(refopt.Prodigy)
class ProdigyUpdate(Update):
    FIXED = ("d0",)

    @staticmethod
    def coefficients(rule: refopt.Prodigy, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        """The step's own d is `tree.d` while it measures, and `tree.last_d` when it updates."""
        (beta1, beta2), tree = numbers.betas, numbers.tree
        if rule.bias_correction:
            lr = lr * mx.sqrt(bias_correction(beta2, t)) / bias_correction(beta1, t)
        lr_in_sum = mx.where(lr > 0, 1.0, 0.0) if rule.safeguard_warmup else lr
        measuring, updating = (d / tree.first_d * d for d in (tree.d, tree.last_d))
        return {
            **weight_decay(rule, numbers, tree.last_d * lr),
            **average("beta1", beta1),
            **average("beta2", beta2),
            "beta3": _beta3(rule, numbers),
            "progress_gain": measuring * lr,
            "measured_gain": measuring * lr_in_sum,
            "gain": updating * lr_in_sum,
            "w": tree.last_d / tree.first_d,
            "rate": tree.last_d * lr,
            "eps": numbers.eps * (tree.d / tree.first_d),
        }

    @staticmethod
    def measure(
        rule: refopt.Prodigy, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> dict[str, mx.array]:
        g = with_l2(coef, x, g)
        return {
            "progress": coef.progress_gain * g * (state["origin"] - finite_part(x)),
            "size": mx.abs(coef.beta3 * state["grad_sum"] + coef.measured_gain * g),
        }

    @staticmethod
    def combine(
        rule: refopt.Prodigy, numbers: Numbers, totals: dict[str, mx.array]
    ) -> dict[str, mx.array]:
        tree, has_size = numbers.tree, totals["size"] > 0
        r = _beta3(rule, numbers) * tree.d_numerator + totals["progress"]
        estimate = numbers.d_coef * r / mx.where(has_size, totals["size"], 1)
        d = d_max = mx.maximum(tree.d_max, mx.where(has_size, estimate, 0))
        if rule.growth_rate:
            d = mx.where(tree.d == tree.first_d, d, mx.minimum(d, tree.d * numbers.growth_rate))
        d = mx.where(has_size, d, tree.d)
        return {"d": d, "last_d": tree.d, "d_max": d_max, "d_numerator": r}

    @staticmethod
    def update(
        rule: refopt.Prodigy, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g = with_l2(coef, x, g)
        state.put("grad_sum", coef.beta3 * state["grad_sum"] + coef.gain * g)
        g = coef.w * g
        m = state.put("exp_avg", coef.beta1 * state["exp_avg"] + coef.beta1_rest * g)
        v = state.put("exp_avg_sq", coef.beta2 * state["exp_avg_sq"] + coef.beta2_rest * g * g)
        return coef.keep * x - coef.rate * m / (floored_root(v) + coef.eps)


def _beta3(rule: refopt.Prodigy, numbers: Numbers) -> mx.array:
    return mx.sqrt(numbers.betas[1].kept) if rule.beta3 is None else numbers.beta3.kept


class Prodigy(RuleOptimizer):
    """`refopt.Prodigy` on MLX. Its step size is `optimizer.state["tree_values"]["d"]`."""

    SPEC = refopt.Prodigy

    @declared
    def __init__(
        self,
        learning_rate: Number = 1.0,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        *,
        beta3: Number | None = None,
        d0: float = 1e-6,
        d_coef: Number = 1.0,
        growth_rate: Number | None = None,
        bias_correction: bool = False,
        safeguard_warmup: bool = False,
        decoupled_decay: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...
