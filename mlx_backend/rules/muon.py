"""Muon, and the parts of its step that NorMuon shares."""

import math
from collections.abc import Sequence
from typing import Literal, Unpack

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, implements
from mlx_backend.kernels.norms import root
from mlx_backend.kernels.sums import column_products, total
from mlx_backend.kernels.workarounds import fusion_barrier, kernel_input
from mlx_backend.optimizers.hidden_layers import HiddenLayersOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Shared, declared
from mlx_backend.rules.coefficients import (
    bias_correction,
    weight_decay,
    with_l2,
)
from refopt.rules.polar_express import POLAR_EXPRESS_MARGIN, polar_express

Polynomial = list[mx.array]  # a, b and c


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
            **_polynomials(rule, numbers),
        }

    @staticmethod
    def update(
        rule: refopt.Muon, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        d = direction(coef, x, g, state)
        if x.ndim < 2:
            return coef.keep * x - coef.rate * d
        o = orthogonalized(rule, coef, d)
        return coef.keep * x - scaled_rate(rule, coef, *o.shape[1:]) * o.reshape(x.shape)

    @staticmethod
    def only_shrinks(rule: refopt.Muon) -> bool:
        return rule.decoupled_decay


class Muon(HiddenLayersOptimizer):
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
        ns_coefficients: Sequence[Number] = (3.4445, -4.775, 2.0315),
        polar_express: bool = False,
        ns_dtype: Literal["bfloat16"] | None = None,
        batch_axes: int | None = None,
        eps: Number = 1e-7,
        scale: Literal["rows", "columns", "adamw", "none"] = "rows",
        decoupled_decay: bool = True,
        average_gradients: bool = True,
        bias_correction: bool = False,
        eps_as_floor: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...


def direction(coef: Coefficients, x: mx.array, g: mx.array, state: Moments) -> mx.array:
    """Update the momentum, and return what is to be orthogonalized."""
    g = with_l2(coef, x, g)
    m = state.put("velocity", coef.momentum * state["velocity"] + coef.gain * g)
    return coef.of_m * m + coef.of_g * g


def orthogonalized(rule: refopt.Muon, coef: Coefficients, d: mx.array) -> mx.array:
    """The result has the three axes (matrix, row, column)."""
    axes = min(rule.batch_axes or 0, d.ndim - 2)
    rows, columns = d.shape[axes], math.prod(d.shape[axes + 1 :])
    o = _normalized(rule, d.reshape(-1, rows, columns), coef.eps)
    polynomials = [[getattr(coef, name) for name in _names(rule, i)] for i in range(rule.ns_steps)]
    iterate = _newton_schulz_in_bfloat16 if rule.ns_dtype else _newton_schulz
    return iterate(o, polynomials, rows > columns)


def scaled_rate(rule: refopt.Muon, coef: Coefficients, rows: int, columns: int) -> mx.array:
    """The rate times the factor k of a matrix of this shape."""
    aspect = {"rows": rows / columns, "columns": columns / rows, "none": 1}.get(rule.scale)
    gain = math.sqrt(max(1, aspect) if aspect else max(rows, columns) / 25)
    return fusion_barrier(coef.rate * kernel_input(gain))


def _names(rule: refopt.Muon, iteration: int) -> list[str]:
    """Those of the coefficients of one iteration's polynomial."""
    return [f"{name}{iteration if rule.polar_express else 0}" for name in "abc"]


def _polynomials(rule: refopt.Muon, numbers: Numbers) -> Scalars:
    named: Scalars = {}
    for i in range(rule.ns_steps):
        values = polar_express(i) if rule.polar_express else numbers.ns_coefficients
        named.update(zip(_names(rule, i), values, strict=True))
    return named


def _normalized(rule: refopt.Muon, d: mx.array, eps: mx.array) -> mx.array:
    """Each matrix over its Frobenius norm. Scaling first keeps squares and norm in range."""
    peak = mx.abs(mx.stop_gradient(d)).max((1, 2), keepdims=True)
    peak = fusion_barrier(mx.clip(peak, 1e-30, 1e30))
    d, eps = d / peak, eps / peak
    size = root(total(total(mx.square(d)), (-2,)))
    if rule.polar_express:
        size = POLAR_EXPRESS_MARGIN * size
    size = mx.maximum(size, eps) if rule.eps_as_floor else size + eps
    return d / fusion_barrier(mx.where(size == 0, 1, size))


def _newton_schulz(o: mx.array, polynomials: list[Polynomial], tall: bool) -> mx.array:
    """o ← (a + A·(b + c·A))·o, where A is the Gram matrix of the shorter side."""
    identity = mx.array(np.eye(min(o.shape[1:])), o.dtype)
    for a, b, c in polynomials:
        gram = _gram(o, tall)
        polynomial = mx.addmm(a * identity, gram, b * identity + c * gram)
        o = o @ polynomial if tall else polynomial @ o
    return o


def _newton_schulz_in_bfloat16(o: mx.array, polynomials: list[Polynomial], tall: bool) -> mx.array:
    """o ← a·o + (b·A + c·A²)·o. Rounding a and b into a matrix would change the polynomial."""
    dtype, o = o.dtype, o.astype(mx.bfloat16)
    for a, b, c in polynomials:
        gram = _gram(o, tall)
        rest = (b * gram + c * (gram @ gram)).astype(mx.bfloat16)
        o = (a * o + (o @ rest if tall else rest @ o)).astype(mx.bfloat16)
    return o.astype(dtype)


def _gram(o: mx.array, tall: bool) -> mx.array:
    """The blocks of a long matrix are added up in at least float32."""
    o, wide = o if tall else o.swapaxes(1, 2), mx.result_type(o.dtype, mx.float32)
    return column_products(o, o, lambda a, b: (a @ b).astype(wide)).astype(o.dtype)
