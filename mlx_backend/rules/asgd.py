"""ASGD."""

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
    shrinking,
    with_l2,
)


@implements(refopt.ASGD)
class ASGDUpdate(Update):
    @staticmethod
    def coefficients(rule: refopt.ASGD, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        return {
            **coupled_decay(numbers),
            "rate": lr,
            "lambd": numbers.lambd,
            "next_eta": lr * mx.exp(-numbers.alpha * mx.log1p(numbers.lambd * lr * t)),
            "next_mu": 1 / mx.maximum(t - numbers.t0, 1),
        }

    @staticmethod
    def start(rule: refopt.ASGD, coef: Coefficients, x: mx.array) -> dict[str, mx.array]:
        return {"eta": coef.rate}

    @staticmethod
    def update(
        rule: refopt.ASGD, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        eta, mu = state["eta"], state["mu"]
        x = shrinking(coef.lambd * eta) * x - eta * with_l2(coef, x, g)
        # Until the averaging starts, the mean is the parameter to the last bit.
        point, mean = finite_part(x), state["ax"]
        state.put("ax", mx.where(mu == 1, point, mean + mu * (point - mean)))
        state.put("eta", coef.next_eta)
        state.put("mu", coef.next_mu)
        return x

    @staticmethod
    def point_to_evaluate(
        rule: refopt.ASGD, coef: Coefficients, x: mx.array, state: Moments
    ) -> mx.array:
        return state["ax"]


class ASGD(RuleOptimizer):
    """`refopt.ASGD` on MLX. `evaluation_parameters` gives the mean."""

    SPEC = refopt.ASGD

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.01,
        lambd: Number = 0.0001,
        alpha: Number = 0.75,
        t0: Number = 1e6,
        weight_decay: Number = 0.0,
        **shared: Unpack[Shared],
    ) -> None: ...
