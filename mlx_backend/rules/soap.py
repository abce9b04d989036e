"""SOAP. Its decompositions run on the CPU, and only on its turns."""

import functools
from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.fields import Fields
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, implements
from mlx_backend.manifolds.matrices import is_finite, product, transposed
from mlx_backend.manifolds.spectral import eigh, for_lapack
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Pair, Shared, declared
from mlx_backend.rules.coefficients import adam_coefficients, average, weight_decay
from mlx_backend.rules.divisors import floored_root
from mlx_backend.rules.kronecker import accumulate, facing, multiplied
from refopt.rules.kronecker import Layout, layout_of


@implements(refopt.SOAP)
class SOAPUpdate(Update):
    @staticmethod
    def coefficients(rule: refopt.SOAP, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        is_first = t == 1
        lr, count = mx.where(is_first, 0, lr), mx.maximum(t - 1, 1)
        named = adam_coefficients(numbers, lr, count, rule.eps_hat, rule.bias_correction)
        named |= weight_decay(rule, numbers, lr)
        for name in ("beta1", "beta2"):  # the first step leaves m and v as they are
            named[name] = mx.where(is_first, 1, named[name])
            named[f"{name}_rest"] = mx.where(is_first, 0, named[f"{name}_rest"])
        if rule.decay_last:
            named["rate"] = named["rate"] * named["keep"]
        beta = numbers.betas[1] if rule.shampoo_beta is None else numbers.shampoo_beta
        return named | average("beta", beta)

    @staticmethod
    def update(
        rule: refopt.SOAP, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        layout = layout_of(rule, state.shape)
        g = g.reshape(layout.shape)
        bases = {side: state[f"{side}_basis"] for side in layout.sides}
        h = multiplied({side: transposed(q) for side, q in bases.items()}, g).reshape(x.shape)
        m = state.put("exp_avg", coef.beta1 * state["exp_avg"] + coef.beta1_rest * h)
        v = state.put("exp_avg_sq", coef.beta2 * state["exp_avg_sq"] + coef.beta2_rest * h * h)
        n = multiplied(bases, (m / (floored_root(v) + coef.eps)).reshape(layout.shape))
        if layout.sides:
            accumulate(state, layout, g, coef.beta, coef.beta_rest)
            state.every(rule.precondition_frequency, functools.partial(_refreshed, state, layout))
        return coef.keep * x - coef.rate * n.reshape(x.shape)

    @staticmethod
    def only_shrinks(rule: refopt.SOAP) -> bool:
        return not rule.decay_last


class SOAP(RuleOptimizer):
    """`refopt.SOAP` on MLX."""

    SPEC = refopt.SOAP

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.003,
        betas: Pair = (0.95, 0.95),
        eps: Number = 1e-8,
        weight_decay: Number = 0.01,
        *,
        shampoo_beta: Number | None = None,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10_000,
        precondition_vectors: bool = False,
        batch_axes: int = 0,
        bias_correction: bool = True,
        eps_hat: bool = False,
        decay_last: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...


def _refreshed(state: Moments, layout: Layout) -> Fields:
    """The new bases, and the moments in them. In step 1 the moments are zero in any basis."""
    m, v = (state[name].reshape(layout.shape) for name in ("exp_avg", "exp_avg_sq"))
    new = {}
    for side in layout.sides:
        statistics, old = state[f"{side}_statistics"], state[f"{side}_basis"]
        image = product(statistics, old)
        order = mx.argsort(-mx.stop_gradient(old * image).sum(-2, keepdims=True), axis=-1)
        basis = _basis(statistics, mx.take_along_axis(image, order, axis=-1), state.step == 1)
        new[f"{side}_basis"] = basis
        m = multiplied({side: transposed(basis)}, multiplied({side: old}, m))
        v = facing(side, mx.take_along_axis(facing(side, v), transposed(order), axis=-2))
    return new | {"exp_avg": m.reshape(state.shape), "exp_avg_sq": v.reshape(state.shape)}


def _basis(statistics: mx.array, image: mx.array, is_first: mx.array) -> mx.array:
    # A graph holds both decompositions. The one that is not due gets zeros, which cost less.
    eigenvectors = eigh(mx.where(is_first, statistics, 0))[1][..., ::-1]
    iterated = mx.linalg.qr(for_lapack(mx.where(is_first, 0, image)), stream=mx.cpu)[0]
    return mx.where(is_finite(image), mx.where(is_first, eigenvectors, iterated), mx.nan)
