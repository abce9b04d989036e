"""The twiddle rule, on a batch of buffers of one shape."""

import mlx.core as mx

import refopt
from mlx_backend.engine.clipping import norm
from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import Scalar
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.rules.adam import adam_coefficients
from mlx_backend.state.fields import Moments


class Twiddle(RuleOptimizer):
    """`refopt.Twiddle` on MLX. `RuleOptimizer` has the shared arguments."""

    SPEC = refopt.Twiddle

    @staticmethod
    def coefficients(rule: refopt.Twiddle, lr: mx.array, t: mx.array) -> dict[str, Scalar]:
        adam = adam_coefficients(lr, t, rule.betas, rule.eps, corrected=rule.method == "adam")
        return adam | {"limit": rule.grad_clip, "damping": rule.damping, "tiny": rule.TINY}

    @staticmethod
    def advance(
        rule: refopt.Twiddle, k: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        def pairs(a: mx.array) -> tuple[mx.array, mx.array]:
            a = a.reshape(*a.shape[: a.ndim - len(state.shape)], -1, 2)
            return a[..., 0], a[..., 1]

        def on_circle(re: mx.array, im: mx.array) -> tuple[mx.array, mx.array]:
            magnitude = mx.maximum(mx.sqrt(re * re + im * im), k.tiny)
            return re / magnitude, im / magnitude

        def clipped(z: mx.array, axes: int) -> mx.array:
            if not rule.grad_clip:
                return z
            return z * (k.limit / mx.maximum(norm(z, axes), k.limit))

        if rule.method == "sgd" and not rule.on_angles:
            y = x - k.rate * clipped(g, len(state.shape))
            return (
                mx.stack([*on_circle(*pairs(y))], axis=-1).reshape(x.shape) if rule.project else y
            )
        (re, im), (g_re, g_im) = on_circle(*pairs(x)), pairs(g)
        d = a = clipped(g_im * re - g_re * im, 1)
        if rule.method == "adam":
            d = state.put("exp_avg", k.beta1 * state["exp_avg"] + k.beta1_rest * a)
        if rule.method in ("adam", "diag_precond"):
            v = state.put("exp_avg_sq", k.beta2 * state["exp_avg_sq"] + k.beta2_rest * a * a)
            d = d / (mx.sqrt(v) + k.eps)
        if rule.method == "gauss_newton":
            d = a / (a * a + k.damping)
        cos, sin = mx.cos(k.rate * d), mx.sin(k.rate * d)
        return mx.stack([re * cos + im * sin, im * cos - re * sin], axis=-1).reshape(x.shape)
