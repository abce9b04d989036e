"""Adafactor, on a batch of tensors of one shape."""

import math

import mlx.core as mx

import refopt
from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import Scalar, average, scalar
from mlx_backend.kernels.workarounds import apart
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.state.fields import Moments


class Adafactor(RuleOptimizer):
    """`refopt.Adafactor` on MLX. `RuleOptimizer` has the shared arguments."""

    SPEC = refopt.Adafactor

    @staticmethod
    def coefficients(rule: refopt.Adafactor, lr: mx.array, t: mx.array) -> dict[str, Scalar]:
        rate = lr
        if rule.relative_step:
            cap = scalar(1e-6) * t if rule.warmup_init else scalar(rule.fixed_relative_step or lr)
            rate = mx.minimum(cap, mx.rsqrt(t))
        rest = scalar(t ** scalar(rule.decay_rate))
        decay = scalar(rule.weight_decay)
        return {
            **average("beta1", rule.beta_1 or 0.0),
            "beta2": 1 - rest,
            "beta2_rest": rest,
            "added": 0.0 if rule.eps_as_floor else rule.eps[0],
            "floor": rule.eps[0] if rule.eps_as_floor else 0.0,
            "eps2": rule.eps[1],
            "threshold": rule.clip_threshold,
            "rate": rate,
            "decay": decay,
            "keep": 1 - (1 if rule.decay_scale == "one" else lr) * decay,
            "measured": 1 - lr * decay if rule.rms_after_decay else 1.0,
        }

    @staticmethod
    def advance(
        rule: refopt.Adafactor, k: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        def rms(a: mx.array) -> mx.array:
            return mx.sqrt(_mean(mx.square(a), tuple(range(-len(state.shape), 0))))

        def averaged(name: str, square: mx.array) -> mx.array:
            return state.put(name, k.beta2 * state[name] + k.beta2_rest * (square + k.added))

        if axes := rule.factored_axes(state.shape):
            r = averaged("row_var", _mean(mx.square(g), axes[1:]))
            c = averaged("col_var", _mean(mx.square(g), axes[:1]))
            # Roots first: with a zero gradient, r · c is 1e-60 and so no float32.
            of_rows = mx.sqrt(mx.maximum(_mean(r, axes[:1]), k.floor)) * mx.rsqrt(r)
            inverse_root = apart(of_rows) * apart(mx.rsqrt(c))
        else:
            inverse_root = mx.rsqrt(averaged("variance", mx.square(g)))
        u = g * (
            mx.minimum(inverse_root, scalar(1 / k.floor)) if rule.eps_as_floor else inverse_root
        )
        alpha = k.rate
        if rule.scale_parameter:
            alpha = alpha * mx.maximum(k.eps2, mx.abs(k.measured) * rms(x))
        d = u * apart(alpha / mx.maximum(1, rms(u) / k.threshold))
        if rule.beta_1 is not None:
            d = state.put("exp_avg", k.beta1 * state["exp_avg"] + k.beta1_rest * d)
        return (apart(1 - alpha * k.decay) if rule.decay_scale == "alpha" else k.keep) * x - d


def _mean(a: mx.array, axes: tuple[int, ...]) -> mx.array:
    count = math.prod(a.shape[axis] for axis in axes)
    # Rows first, since one running sum over millions of elements loses digits on a CPU.
    if len(axes) > 1:
        a = a.sum(-1, keepdims=True)
    # `mx.mean` would print 1 / count into the next kernel, and so compile one for each shape.
    return a.sum(axes, keepdims=True) * scalar(1 / count)
