"""Adagrad divides each coordinate's gradient by the root of the sum of all its squares so far.

Coordinates that rarely have a gradient keep taking long steps, which suits sparse features. The
sum never shrinks, so every coordinate slows down for good.

Duchi, Hazan and Singer (2011), "Adaptive Subgradient Methods for Online Learning and Stochastic
Optimization".
"""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from refopt.arrays import Array, SecondMoment, filled, floored
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.rules.weight_decay import decay
from refopt.state import State
from refopt.validation import NonNegative


@dataclass(frozen=True, eq=False, kw_only=True)
class AdagradState(State):
    """`sum` is s."""

    sum: SecondMoment


@register
@dataclass(frozen=True)
class Adagrad(Rule[AdagradState]):
    """Gradient descent scaled by the whole history.

    Args:
        eps: Keeps the divisor away from zero.
        lr_decay: Lowers the rate with each step of the parameter.
        initial_accumulator_value: Where s starts.
        weight_decay: The strength of weight decay.
        decoupled_decay: Shrink the parameter instead of adding to the gradient.
        eps_inside_root: Divide by √(s + eps).

    >>> rule, x = Adagrad(1.0), np.array([2.0])
    >>> x, state = rule.step(x, np.array([3.0]), rule.init(x))  # 3 / 3
    >>> rule.step(x, np.array([4.0]), state)[0]  # 4 / 5
    array([0.2])
    """

    learning_rate: NonNegative = 1e-2
    eps: NonNegative = 1e-10
    _: KW_ONLY
    lr_decay: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 0.0
    weight_decay: NonNegative = 0.0
    decoupled_decay: bool = False
    eps_inside_root: bool = False

    POINTWISE = True

    def init(self, x: Array) -> AdagradState:
        """The sum starts at `initial_accumulator_value`."""
        return AdagradState(sum=filled(x.shape, self.initial_accumulator_value))

    def step(self, x: Array, g: Array, state: AdagradState) -> tuple[Array, AdagradState]:
        """One step, after weight decay.

        lr = learning_rate / (1 + (t − 1) · lr_decay)
        s ← s + g²
        d = g / (√s + eps)
        x ← x − lr · d
        """
        t, eps = state.step + 1, self.eps
        lr = self.learning_rate / (1 + (t - 1) * self.lr_decay)
        x, g = decay(x, g, lr, self.weight_decay, self.decoupled_decay)
        s = state.sum + g * g
        d = g / floored(np.sqrt(s + eps) if self.eps_inside_root else np.sqrt(s) + eps)
        x = x - lr * d
        return x, AdagradState(t, sum=s)

    DIALECTS: ClassVar[Dialects] = {
        "torch": {},
        "optax": {"initial_accumulator_value": 0.1, "eps": 1e-7, "eps_inside_root": True},
        "mlx": {"eps": 1e-8},
        "keras": {
            "learning_rate": 1e-3,
            "initial_accumulator_value": 0.1,
            "eps": 1e-7,
            "eps_inside_root": True,
            "decoupled_decay": True,
        },
        "burn": {"eps": 1e-5},
    }
