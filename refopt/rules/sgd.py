"""Stochastic gradient descent walks against the gradient.

With momentum it walks along a decaying sum of past gradients, so that directions in which they
agree add up and those in which they alternate cancel. Nesterov's variant looks one step further
along that sum.

Polyak (1964), "Some methods of speeding up the convergence of iteration methods";
Sutskever et al. (2013), "On the importance of initialization and momentum in deep learning".
"""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from refopt.arrays import Array, FirstMoment, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.rules.weight_decay import decay
from refopt.state import State
from refopt.validation import DecayRate, NonNegative


@dataclass(frozen=True, eq=False)
class SGDState(State):
    """`velocity` is b. It exists once there has been momentum."""

    velocity: FirstMoment | None = None


@register
@dataclass(frozen=True)
class SGD(Rule[SGDState]):
    """Gradient descent, with optional momentum.

    Args:
        momentum: How much of the velocity survives a step. At 0, d = g and the velocity rests.
        weight_decay: The strength of weight decay.
        dampening: The share of each gradient that is kept out of the velocity.
        nesterov: Look one step ahead.
        decoupled_decay: Shrink the parameter instead of adding to the gradient.
        damp_first_step: Apply dampening at t = 1 too.
        damp_lookahead: Apply dampening to the gradient in Nesterov's direction too.
        lr_in_buffer: Keep the rate inside the velocity. This shows when the rate changes.

    >>> import numpy as np
    >>> rule, x, g = SGD(0.1, momentum=0.5), np.array([1.0]), np.array([1.0])
    >>> x, state = rule.step(x, g, rule.init(x))  # b = 1
    >>> x, state = rule.step(x, g, state)  # b = 1.5
    >>> x
    array([0.75])
    """

    momentum: NonNegative = 0.0
    weight_decay: NonNegative = 0.0
    dampening: DecayRate = 0.0
    nesterov: bool = False
    _: KW_ONLY
    decoupled_decay: bool = False
    damp_first_step: bool = False
    damp_lookahead: bool = False
    lr_in_buffer: bool = False

    POINTWISE = True
    OPTIONAL_ARRAYS = ("velocity",)

    def init(self, x: Array) -> SGDState:
        """The velocity starts at zero."""
        return SGDState(0, zeros(x.shape) if self.momentum else None)

    def step(self, x: Array, g: Array, state: SGDState) -> tuple[Array, SGDState]:
        """One step, after weight decay.

        b ← momentum · b + (1 − dampening) · g      not dampened at t = 1
        d = b                                       Nesterov: d = g + momentum · b
        x ← x − lr · d
        """
        t, b, lr = state.step + 1, state.velocity, self.learning_rate
        x, g = decay(x, g, lr, self.weight_decay, self.decoupled_decay)
        if b is None or not self.momentum:
            return x - lr * g, SGDState(t, b)
        if self.lr_in_buffer:
            g, lr = lr * g, 1.0
        dampened = (1 - self.dampening) * g if t > 1 or self.damp_first_step else g
        b = self.momentum * b + dampened
        d = b
        if self.nesterov:
            d = (dampened if self.damp_lookahead else g) + self.momentum * b
        x = x - lr * d
        return x, SGDState(t, b)

    DIALECTS: ClassVar[Dialects] = {
        "torch": {},
        "optax": {},
        "mlx": {"damp_first_step": True},
        "keras": {"learning_rate": 1e-2, "lr_in_buffer": True, "decoupled_decay": True},
        "burn": {"dampening": 0.1},
        "luma": {"damp_first_step": True, "damp_lookahead": True},
    }
