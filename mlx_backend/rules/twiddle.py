"""The twiddle rule, on a batch of buffers of one shape."""

from typing import Literal, Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, implements
from mlx_backend.kernels.norms import clip_factor, norm
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Pair, Shared, declared
from mlx_backend.rules.coefficients import adam_coefficients
from mlx_backend.rules.divisors import floored, floored_root

# The square of a larger twiddle may overflow float32, so it is shrunk first, which is exact.
HUGE, SHRINKING = 2.0**63, 2.0**-65


@implements(refopt.Twiddle)
class TwiddleUpdate(Update):
    SWITCHES = ("grad_clip",)

    @staticmethod
    def coefficients(rule: refopt.Twiddle, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        adam = adam_coefficients(numbers, lr, t, corrected=rule.method == "adam")
        return adam | {"limit": numbers.grad_clip, "damping": numbers.damping}

    @staticmethod
    def update(
        rule: refopt.Twiddle, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        def pairs(a: mx.array) -> tuple[mx.array, mx.array]:
            a = a.reshape(-1, 2)
            return a[..., 0], a[..., 1]

        def clipped(z: mx.array, axes: int) -> mx.array:
            if not rule.grad_clip:
                return z
            return z * mx.where(coef.limit > 0, clip_factor(coef.limit, norm(z, axes)), 1)

        def joined(re: mx.array, im: mx.array) -> mx.array:
            return mx.where(is_infinite, x, mx.stack([re, im], axis=-1).reshape(x.shape))

        # As under every rule, an infinite element counts as 0 and stays as it is.
        is_infinite = mx.abs(x) == mx.inf
        w = mx.where(is_infinite, 0, x)
        if rule.method == "sgd" and not rule.on_angles:
            moved = pairs(w - coef.rate * clipped(g, len(state.shape)))
            return joined(*(_on_circle(*moved) if rule.project else moved))
        (re, im), (g_re, g_im) = _on_circle(*pairs(w)), pairs(g)
        d = a = clipped(g_im * re - g_re * im, 1)
        if rule.method == "adam":
            d = state.put("exp_avg", coef.beta1 * state["exp_avg"] + coef.beta1_rest * a)
        if rule.method in ("adam", "diag_precond"):
            v = state.put("exp_avg_sq", coef.beta2 * state["exp_avg_sq"] + coef.beta2_rest * a * a)
            d = d / (floored_root(v) + coef.eps)
        if rule.method == "gauss_newton":
            d = a / floored(a * a + coef.damping)
        cos, sin = mx.cos(coef.rate * d), mx.sin(coef.rate * d)
        return joined(re * cos + im * sin, im * cos - re * sin)

    @staticmethod
    def projected(rule: refopt.Twiddle, coef: Coefficients, x: mx.array) -> mx.array:
        w = x.reshape(-1, 2)
        on_circle = mx.stack(list(_on_circle(w[:, 0], w[:, 1])), axis=-1).reshape(x.shape)
        return on_circle if rule.is_constrained else x


class Twiddle(RuleOptimizer):
    """`refopt.Twiddle` on MLX."""

    SPEC = refopt.Twiddle

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.001,
        method: Literal["sgd", "adam", "diag_precond", "gauss_newton"] = "adam",
        *,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-8,
        grad_clip: Number = 0.0,
        on_angles: bool = False,
        project: bool = True,
        damping: Number = 0.001,
        **shared: Unpack[Shared],
    ) -> None: ...


def _on_circle(re: mx.array, im: mx.array) -> tuple[mx.array, mx.array]:
    scale = mx.where(mx.maximum(mx.abs(re), mx.abs(im)) < HUGE, 1, SHRINKING)
    re, im = re * scale, im * scale
    magnitude = mx.maximum(mx.sqrt(re * re + im * im), refopt.Twiddle.TINY)
    return re / magnitude, im / magnitude
