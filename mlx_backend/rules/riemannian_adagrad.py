"""Riemannian Adagrad."""

from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Shared, declared
from mlx_backend.rules.coefficients import decayed_rate
from mlx_backend.rules.divisors import floored_root
from mlx_backend.rules.riemannian import (
    FLAT,
    Manifolds,
    RiemannianUpdate,
    followed,
    shared_coefficients,
    stabilized_point,
    tangent_gradient,
)


@implements(refopt.RiemannianAdagrad)
class RiemannianAdagradUpdate(RiemannianUpdate):
    @staticmethod
    def coefficients(
        rule: refopt.RiemannianAdagrad, numbers: Numbers, lr: mx.array, t: mx.array
    ) -> Scalars:
        return shared_coefficients(rule, numbers) | {
            "eps": numbers.eps,
            "rate": -decayed_rate(lr, numbers, t),
        }

    @staticmethod
    def update(
        rule: refopt.RiemannianAdagrad, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        _, square = tangent_gradient(rule, coef, x, g)
        s = state.put("sum", state["sum"] + square)
        y = followed(rule, coef, x, g, coef.rate / (floored_root(s) + coef.eps))
        return stabilized_point(rule, coef, state, y)


class RiemannianAdagrad(RuleOptimizer):
    """`refopt.RiemannianAdagrad` on MLX."""

    SPEC = refopt.RiemannianAdagrad

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.01,
        eps: Number = 1e-10,
        *,
        manifold: Manifolds = FLAT,
        weight_decay: Number = 0.0,
        stabilize: int | None = None,
        plain_decay: bool = False,
        lr_decay: Number = 0.0,
        **shared: Unpack[Shared],
    ) -> None: ...
