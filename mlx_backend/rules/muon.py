"""Muon, on a batch of matrices of one shape."""

import math
from typing import Literal, Unpack

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.engine.update import Coefficients, Scalars, Update, implements
from mlx_backend.kernels.workarounds import fusion_barrier, kernel_input
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Shared, declared
from mlx_backend.rules.coefficients import (
    bias_correction,
    weight_decay,
    with_l2,
)
from mlx_backend.state.moments import Moments
from mlx_backend.state.numbers import Numbers


@implements(refopt.Muon)
class MuonUpdate(Update):
    @staticmethod
    def coefficients(rule: refopt.Muon, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        mu = numbers.momentum
        gain = mu.rest if rule.average_gradients else 1.0
        of_m, of_g = (mu.kept, gain) if rule.nesterov else (1.0, 0.0)
        if rule.bias_correction:
            of_m = of_m / bias_correction(mu, t + 1 if rule.nesterov else t)
            of_g = of_g / bias_correction(mu, t)
        return weight_decay(rule, numbers, lr) | {
            "momentum": mu.kept,
            "gain": gain,
            "of_m": of_m,
            "of_g": of_g,
            "eps": numbers.eps,
            "rate": lr,
        }

    @staticmethod
    def update(
        rule: refopt.Muon, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g = with_l2(coef, x, g)
        m = state.put("velocity", coef.momentum * state["velocity"] + coef.gain * g)
        d = coef.of_m * m + coef.of_g * g
        if len(state.shape) < 2:
            return coef.keep * x - coef.rate * d
        rows, columns = state.shape[0], math.prod(state.shape[1:])
        o = d.reshape(-1, rows, columns)
        size = mx.sqrt(mx.square(o).sum(2, keepdims=True).sum(1, keepdims=True))
        o = o / fusion_barrier(mx.maximum(size, coef.eps) if rule.eps_as_floor else size + coef.eps)
        o = _newton_schulz(o, rule.ns_steps).reshape(x.shape)
        aspect = {"rows": rows / columns, "columns": columns / rows, "adamw": 0}[rule.scale]
        gain = math.sqrt(max(1, aspect) if aspect else max(rows, columns) / 25)
        return coef.keep * x - fusion_barrier(coef.rate * kernel_input(gain)) * o


class Muon(RuleOptimizer):
    """`refopt.Muon` on MLX."""

    SPEC = refopt.Muon

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.001,
        momentum: Number = 0.95,
        weight_decay: Number = 0.1,
        nesterov: bool = True,
        ns_steps: int = 5,
        *,
        eps: Number = 1e-7,
        scale: Literal["rows", "columns", "adamw"] = "rows",
        decoupled_decay: bool = True,
        average_gradients: bool = True,
        bias_correction: bool = False,
        eps_as_floor: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...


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
