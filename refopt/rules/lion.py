"""Lion moves every coordinate by exactly the learning rate, in the direction of its momentum.

It keeps one average where Adam keeps two. The direction weighs the present gradient more than
the stored average does.

Chen et al. (2023), "Symbolic Discovery of Optimization Algorithms".
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from refopt.arrays import Array, FirstMoment, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.rules.weight_decay import decay
from refopt.state import State
from refopt.validation import DecayRate, NonNegative


@dataclass(frozen=True, eq=False, kw_only=True)
class LionState(State):
    """`exp_avg` is m."""

    exp_avg: FirstMoment


@register
@dataclass(frozen=True)
class Lion(Rule[LionState]):
    """Descent along the sign of the momentum.

    Args:
        betas: The weight of m in the direction, and how much of m survives a step.
        weight_decay: The strength of decoupled weight decay.

    >>> rule, x = Lion(0.1), np.array([1.0, 1.0, 1.0])
    >>> rule.step(x, np.array([3.0, 0.0, -1e-9]), rule.init(x))[0]
    array([0.9, 1. , 1.1])
    """

    learning_rate: NonNegative = 1e-4
    betas: tuple[DecayRate, DecayRate] = (0.9, 0.99)
    weight_decay: NonNegative = 0.0

    POINTWISE = True

    def init(self, x: Array) -> LionState:
        """The average starts at zero."""
        return LionState(exp_avg=zeros(x.shape))

    def step(self, x: Array, g: Array, state: LionState) -> tuple[Array, LionState]:
        """One step, after decoupled weight decay.

        d = sign(beta1 · m + (1 − beta1) · g)
        m ← beta2 · m + (1 − beta2) · g
        x ← x − lr · d
        """
        t, m, lr, (beta1, beta2) = state.step + 1, state.exp_avg, self.learning_rate, self.betas
        x, g = decay(x, g, lr, self.weight_decay, decoupled=True)
        d = np.sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g
        x = x - lr * d
        return x, LionState(t, exp_avg=m)

    DIALECTS: ClassVar[Dialects] = {
        "optax": {"weight_decay": 1e-3},
        "mlx": {},
        "keras": {"learning_rate": 1e-3},
    }
