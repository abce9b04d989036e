"""Riemannian SGD."""

from typing import Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, implements
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Shared, declared
from mlx_backend.rules.coefficients import accelerated, velocity
from mlx_backend.rules.riemannian import (
    FLAT,
    Manifolds,
    RiemannianUpdate,
    followed,
    manifold_of,
    shared_coefficients,
    stabilized,
    stabilized_point,
    tangent_gradient,
)


@implements(refopt.RiemannianSGD)
class RiemannianSGDUpdate(RiemannianUpdate):
    SWITCHES = ("momentum",)

    @staticmethod
    def coefficients(
        rule: refopt.RiemannianSGD, numbers: Numbers, lr: mx.array, t: mx.array
    ) -> Scalars:
        gain = mx.where(t > 1, numbers.dampening.rest, 1)
        weights = velocity(numbers.momentum, gain, 1.0 if rule.nesterov else None)
        return shared_coefficients(rule, numbers) | weights | {"rate": -lr}

    @staticmethod
    def update(
        rule: refopt.RiemannianSGD, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        if not rule.momentum:
            return stabilized_point(rule, coef, state, followed(rule, coef, x, g, coef.rate))
        manifold = manifold_of(rule, coef)
        r, _ = tangent_gradient(rule, coef, x, g)
        b, d = accelerated(coef, state["velocity"], r)
        y, _ = manifold.move(x, d, coef.rate)
        y, b = stabilized(rule, coef, state, y, manifold.transport(x, y, b))
        state.put("velocity", b)
        return y


class RiemannianSGD(RuleOptimizer):
    """`refopt.RiemannianSGD` on MLX."""

    SPEC = refopt.RiemannianSGD

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.001,
        momentum: Number = 0.0,
        *,
        manifold: Manifolds = FLAT,
        weight_decay: Number = 0.0,
        stabilize: int | None = None,
        plain_decay: bool = False,
        dampening: Number = 0.0,
        nesterov: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...
