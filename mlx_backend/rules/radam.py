"""RAdam, with rho computed so that it keeps its digits when beta2 is near 1."""

from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Pair, Shared, declared
from mlx_backend.rules.coefficients import (
    adam_coefficients,
    bias_correction,
    weight_decay,
    with_l2,
)
from mlx_backend.rules.divisors import floored_root
from refopt.rules.radam import THRESHOLD


@implements(refopt.RAdam)
class RAdamUpdate(Update):
    @staticmethod
    def coefficients(rule: refopt.RAdam, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        adam = adam_coefficients(numbers, lr, t, rule.eps_hat)
        # No beta2 below 2/3 ever rectifies, and the logarithm needs one above 0.
        rho, rho_inf = rho_and_limit(mx.minimum(numbers.betas[1].rest, 0.5), t)
        rectifies = rho > THRESHOLD
        r = mx.sqrt(_precision(rho) / _precision(rho_inf))
        rate = mx.where(rectifies, r * adam["rate"], lr / bias_correction(numbers.betas[0], t))
        own: Scalars = {"rate": rate, "rectifies": rectifies.astype(mx.float32)}
        return weight_decay(rule, numbers, lr) | adam | own

    @staticmethod
    def update(
        rule: refopt.RAdam, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g = with_l2(coef, x, g)
        m = state.put("exp_avg", coef.beta1 * state["exp_avg"] + coef.beta1_rest * g)
        v = state.put("exp_avg_sq", coef.beta2 * state["exp_avg_sq"] + coef.beta2_rest * g * g)
        divisor = mx.where(coef.rectifies > 0, floored_root(v) + coef.eps, 1)
        return coef.keep * x - coef.rate * m / divisor


class RAdam(RuleOptimizer):
    """`refopt.RAdam` on MLX."""

    SPEC = refopt.RAdam

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.001,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        *,
        decoupled_decay: bool = False,
        eps_hat: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...


def rho_and_limit(rest: mx.array, t: mx.array) -> tuple[mx.array, mx.array]:
    """rho and rho_inf, for beta2 = 1 − rest.

    With h = −log(beta2) / 2, rho is t + coth(h) − t · coth(t · h). The two poles cancel exactly,
    so while t · h is small they are left out of both terms.
    """
    h, limit = -mx.log1p(-rest) / 2, 2 / rest - 1
    early = t - (t * _coth_without_pole(mx.minimum(t * h, 1)) - _coth_without_pole(h))
    power = mx.exp(-2 * mx.maximum(t * h, 1))
    return mx.where(t * h < 1, early, limit - 2 * t * power / (1 - power)), limit


def _coth_without_pole(a: mx.array) -> mx.array:
    """coth(a) − 1 / a by Lambert's continued fraction, to float32's precision for a up to 1."""
    square = a * a
    return a / (3 + square / (5 + square / (7 + square / (9 + square / 11))))


def _precision(rho: mx.array) -> mx.array:
    """The inverse of the variance of 1 / √v, up to a factor. The floor keeps it above 0."""
    rho = mx.maximum(rho, THRESHOLD)
    return (rho - 4) * (rho - 2) / rho
