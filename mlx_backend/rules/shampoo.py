"""Shampoo. Its eigendecompositions run on the CPU, and only on its turns."""

import functools
from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.fields import Fields
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, implements
from mlx_backend.kernels.norms import norm
from mlx_backend.kernels.workarounds import fusion_barrier
from mlx_backend.manifolds.matrices import product, transposed
from mlx_backend.manifolds.spectral import eigh
from mlx_backend.manifolds.vectors import ratio
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Shared, declared
from mlx_backend.rules.coefficients import average, bias_correction, weight_decay, with_l2
from mlx_backend.rules.divisors import floored_root
from mlx_backend.rules.kronecker import accumulate, multiplied
from refopt.rules.kronecker import Layout, layout_of


@implements(refopt.Shampoo)
class ShampooUpdate(Update):
    @staticmethod
    def coefficients(rule: refopt.Shampoo, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        sums = rule.beta2 is None
        second: Scalars = (
            {"beta2": 1.0, "beta2_rest": 1.0} if sums else average("beta2", numbers.beta2)
        )
        c1 = bias_correction(numbers.beta1, t) if rule.bias_correction else 1.0
        c2 = bias_correction(numbers.beta2, t) if rule.bias_correction and not sums else 1.0
        return weight_decay(rule, numbers, lr) | {
            **average("beta1", numbers.beta1),
            **second,
            "c2": c2,
            "rate": lr / c1,
            "eps": numbers.eps,
            "damping": numbers.damping,
            "matrix_eps": numbers.matrix_eps,
        }

    @staticmethod
    def update(
        rule: refopt.Shampoo, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        g, layout = with_l2(coef, x, g), layout_of(rule, state.shape)
        m = state.put("exp_avg", coef.beta1 * state["exp_avg"] + coef.beta1_rest * g)
        if rule.graft or not layout.sides:
            v = state.put("exp_avg_sq", coef.beta2 * state["exp_avg_sq"] + coef.beta2_rest * g * g)
            a = m / (floored_root(v / coef.c2) + coef.eps)
        if not layout.sides:
            return coef.keep * x - coef.rate * a
        accumulate(state, layout, g.reshape(layout.shape), coef.beta2, coef.beta2_rest)
        state.every(rule.precondition_frequency, functools.partial(_roots, coef, state, layout))
        roots = {side: state[f"{side}_root"] for side in layout.sides}
        d = multiplied(roots, m.reshape(layout.shape))
        if rule.graft:
            d = d * fusion_barrier(ratio(norm(a.reshape(layout.shape), 2), norm(d, 2), 0))
        return coef.keep * x - coef.rate * d.reshape(x.shape)

    @staticmethod
    def only_shrinks(rule: refopt.Shampoo) -> bool:
        return rule.decoupled_decay


class Shampoo(RuleOptimizer):
    """`refopt.Shampoo` on MLX."""

    SPEC = refopt.Shampoo

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.001,
        beta1: Number = 0.9,
        beta2: Number | None = 0.99,
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        *,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10_000,
        precondition_vectors: bool = False,
        batch_axes: int = 0,
        damping: Number = 1e-6,
        matrix_eps: Number = 1e-30,
        graft: bool = True,
        bias_correction: bool = True,
        decoupled_decay: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...


def _roots(coef: Coefficients, state: Moments, layout: Layout) -> Fields:
    roots = {}
    for side in layout.sides:
        values, vectors = eigh(state[f"{side}_statistics"])
        values = mx.maximum(values, 0) / coef.c2
        values = mx.sqrt(values + coef.damping * values[..., -1:] + coef.matrix_eps)
        scales = ratio(
            mx.ones_like(values), mx.sqrt(values) if len(layout.sides) > 1 else values, 0
        )
        roots[f"{side}_root"] = product(vectors * scales, transposed(vectors))
    return roots
