"""LAMB."""

from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, finite_part, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Pair, Shared, declared
from mlx_backend.rules.coefficients import (
    adam_coefficients,
    weight_decay,
    with_l2,
)
from mlx_backend.rules.divisors import LEAST_DIVISOR, floored_root
from mlx_backend.rules.trust_ratio import tensor_norm, trusted


@implements(refopt.LAMB)
class LAMBUpdate(Update):
    @staticmethod
    def coefficients(rule: refopt.LAMB, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        adam = adam_coefficients(numbers, mx.array(1.0), t)
        return weight_decay(rule, numbers, lr) | adam | {"lr": lr}

    @staticmethod
    def update(
        rule: refopt.LAMB, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        m = state.put("exp_avg", coef.beta1 * state["exp_avg"] + coef.beta1_rest * g)
        v = state.put("exp_avg_sq", coef.beta2 * state["exp_avg_sq"] + coef.beta2_rest * g * g)
        u = with_l2(coef, x, coef.rate * m / (floored_root(v) + coef.eps))
        # A decay that leaves nothing of x has made it 0, although `keep` is never quite that.
        kept = mx.where(mx.abs(coef.keep) < LEAST_DIVISOR, 0, mx.abs(coef.keep))
        size = kept * tensor_norm(finite_part(x))
        return coef.keep * x - trusted(u, coef.lr, size, tensor_norm(u))


class LAMB(RuleOptimizer):
    """`refopt.LAMB` on MLX."""

    SPEC = refopt.LAMB

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.001,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-6,
        weight_decay: Number = 0.0,
        *,
        decoupled_decay: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...
