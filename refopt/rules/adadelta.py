"""AdaDelta scales the gradient by the recent size of the steps over that of the gradients.

The step thus has the units of the parameter, and the paper needs no learning rate. It starts at
about √eps and grows from there.

Zeiler (2012), "ADADELTA: An Adaptive Learning Rate Method".
"""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from refopt.arrays import Array, SecondMoment, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.rules.weight_decay import decay
from refopt.state import State
from refopt.validation import DecayRate, NonNegative, Positive


@dataclass(frozen=True, eq=False, kw_only=True)
class AdaDeltaState(State):
    """`square_avg` is v; `acc_delta` is u."""

    square_avg: SecondMoment
    acc_delta: SecondMoment


@register
@dataclass(frozen=True)
class AdaDelta(Rule[AdaDeltaState]):
    """Gradient descent that learns its own step length.

    Args:
        rho: How much of the averages survives a step.
        eps: Starts the steps off, and keeps the divisor away from zero.
        weight_decay: The strength of weight decay.
        decoupled_decay: Shrink the parameter instead of adding to the gradient.

    >>> rule, x = AdaDelta(1.0, rho=0.5, eps=1.0), np.array([2.0])
    >>> rule.step(x, np.array([4.0]), rule.init(x))[0]  # v = 8, d = 4 · 1 / 3
    array([0.66666667])
    """

    learning_rate: NonNegative = 1.0
    rho: DecayRate = 0.9
    eps: Positive = 1e-6
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    decoupled_decay: bool = False

    POINTWISE = True

    def init(self, x: Array) -> AdaDeltaState:
        """Both averages start at zero."""
        return AdaDeltaState(square_avg=zeros(x.shape), acc_delta=zeros(x.shape))

    def step(self, x: Array, g: Array, state: AdaDeltaState) -> tuple[Array, AdaDeltaState]:
        """One step, after weight decay.

        v ← rho · v + (1 − rho) · g²
        d = g · √(u + eps) / √(v + eps)
        u ← rho · u + (1 − rho) · d²
        x ← x − lr · d
        """
        t, lr, rho, eps = state.step + 1, self.learning_rate, self.rho, self.eps
        v, u = state.square_avg, state.acc_delta
        x, g = decay(x, g, lr, self.weight_decay, self.decoupled_decay)
        v = rho * v + (1 - rho) * g * g
        d = g * np.sqrt(u + eps) / np.sqrt(v + eps)
        u = rho * u + (1 - rho) * d * d
        x = x - lr * d
        return x, AdaDeltaState(t, square_avg=v, acc_delta=u)

    DIALECTS: ClassVar[Dialects] = {
        "torch": {},
        "optax": {},
        "mlx": {},
        "keras": {"learning_rate": 1e-3, "rho": 0.95, "eps": 1e-7, "decoupled_decay": True},
    }
