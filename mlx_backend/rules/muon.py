"""Muon, on a batch of matrices of one shape."""

import math

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import Scalar, bias_correction, scalar
from mlx_backend.kernels.workarounds import apart
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.rules.weight_decay import decay_coefficients, with_l2
from mlx_backend.state.fields import Moments


class Muon(RuleOptimizer):
    """`refopt.Muon` on MLX. `RuleOptimizer` has the shared arguments."""

    SPEC = refopt.Muon

    @staticmethod
    def coefficients(rule: refopt.Muon, lr: mx.array, t: mx.array) -> dict[str, Scalar]:
        mu = rule.momentum
        w = 1 - mu if rule.average_gradients else 1.0
        of_m, of_g = (scalar(mu), scalar(w)) if rule.nesterov else (scalar(1), scalar(0))
        if rule.bias_correction:
            of_m = of_m / bias_correction(mu, scalar(t + 1) if rule.nesterov else t)
            of_g = of_g / bias_correction(mu, t)
        named: dict[str, Scalar] = {
            "momentum": mu,
            "gain": w,
            "of_m": of_m,
            "of_g": of_g,
            "eps": rule.eps,
            "rate": lr,
        }
        return decay_coefficients(rule, lr) | named

    @staticmethod
    def advance(
        rule: refopt.Muon, k: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g = with_l2(k, x, g)
        m = state.put("velocity", k.momentum * state["velocity"] + k.gain * g)
        d = k.of_m * m + k.of_g * g
        if len(state.shape) < 2:
            return k.keep * x - k.rate * d
        rows, columns = state.shape[0], math.prod(state.shape[1:])
        o = d.reshape(-1, rows, columns)
        size = mx.sqrt(mx.square(o).sum(2, keepdims=True).sum(1, keepdims=True))
        o = o / apart(mx.maximum(size, k.eps) if rule.eps_as_floor else size + k.eps)
        o = _newton_schulz(o, rule.ns_steps).reshape(x.shape)
        aspect = {"rows": rows / columns, "columns": columns / rows, "adamw": 0}[rule.scale]
        gain = math.sqrt(max(1, aspect) if aspect else max(rows, columns) / 25)
        return k.keep * x - scalar(k.rate * scalar(gain)) * o


def _newton_schulz(o: mx.array, steps: int) -> mx.array:
    """o ← (a + b·A + c·A²)·o, where A is the Gram matrix of the shorter side."""
    a, b, c = refopt.Muon.POLYNOMIAL
    tall, side = o.shape[1] > o.shape[2], min(o.shape[1:])
    identity = mx.array(a * np.eye(side), o.dtype)
    for _ in range(steps):
        gram = o.swapaxes(1, 2) @ o if tall else o @ o.swapaxes(1, 2)
        polynomial = mx.addmm(gram, gram, gram, alpha=c, beta=b) + identity
        o = o @ polynomial if tall else polynomial @ o
    return o
