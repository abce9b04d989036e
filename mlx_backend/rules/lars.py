"""LARS."""

from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, finite_part, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Shared, declared
from mlx_backend.rules.coefficients import (
    coupled_decay,
    with_l2,
)
from mlx_backend.rules.trust_ratio import tensor_norm, trusted


@implements(refopt.LARS)
class LARSUpdate(Update):
    @staticmethod
    def coefficients(rule: refopt.LARS, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        return {
            **coupled_decay(numbers),
            "momentum": numbers.momentum,
            "trust": numbers.trust_coefficient,
            "eps": numbers.eps,
            "inside": lr if rule.lr_in_buffer else 1.0,
            "outside": 1.0 if rule.lr_in_buffer else lr,
        }

    @staticmethod
    def update(
        rule: refopt.LARS, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        d, size = with_l2(coef, x, g), tensor_norm(finite_part(x))
        length = tensor_norm(d) if rule.norm_after_decay else tensor_norm(g) + coef.l2 * size
        push = trusted(d, coef.inside, size, length, coef.trust, coef.eps)
        b = state.put("velocity", coef.momentum * state["velocity"] + push)
        return x - coef.outside * (coef.momentum * b + push if rule.nesterov else b)


class LARS(RuleOptimizer):
    """`refopt.LARS` on MLX."""

    SPEC = refopt.LARS

    @declared
    def __init__(
        self,
        learning_rate: Number = 1.0,
        momentum: Number = 0.9,
        weight_decay: Number = 0.0,
        trust_coefficient: Number = 0.001,
        *,
        eps: Number = 0.0,
        nesterov: bool = False,
        norm_after_decay: bool = False,
        lr_in_buffer: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...
