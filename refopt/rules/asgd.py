"""ASGD takes the steps of SGD at a falling rate, and its result is the mean of the points visited.

Near a minimum, noisy steps circle around it, and their mean lies much closer than any one of them.
The mean starts after step t0, so that the way there does not count.

Polyak and Juditsky (1992), "Acceleration of Stochastic Approximation by Averaging";
Bottou (2012), "Stochastic Gradient Descent Tricks".
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from refopt.arrays import Array, Exact, Weights, filled
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.rules.weight_decay import decay
from refopt.state import State
from refopt.validation import NonNegative


@dataclass(frozen=True, eq=False, kw_only=True)
class ASGDState(State):
    """`ax` is the mean; the numbers `eta` and `mu` are the next step's rate and share in it."""

    ax: Weights
    eta: Exact
    mu: Exact


@register
@dataclass(frozen=True)
class ASGD(Rule[ASGDState]):
    """Averaged stochastic gradient descent. `evaluation_parameters` gives the mean.

    Args:
        learning_rate: Each step works out the next one's eta, so a change acts one step later.
        lambd: Shrinks the parameter, and sets how soon eta falls.
        alpha: The power with which eta falls.
        t0: The mean is over the points from step t0 + 2 on. Until then it is the parameter.
        weight_decay: The strength of weight decay, which is added to the gradient.

    >>> rule, x = ASGD(1.0, lambd=0, t0=0), np.array([0.0])
    >>> state = rule.init(x)
    >>> for _ in range(4):
    ...     x, state = rule.step(x, np.array([-1.0]), state)
    >>> x, rule.evaluation_parameters(x, state)  # the mean of 2, 3 and 4
    (array([4.]), array([3.]))
    """

    learning_rate: NonNegative = 1e-2
    lambd: NonNegative = 1e-4
    alpha: NonNegative = 0.75
    t0: NonNegative = 1e6
    weight_decay: NonNegative = 0.0

    POINTWISE = True

    def init(self, x: Array) -> ASGDState:
        """The mean starts as the parameter, eta as the learning rate, and mu at one."""
        return ASGDState(ax=x, eta=filled((), self.learning_rate), mu=filled((), 1.0))

    def step(self, x: Array, g: Array, state: ASGDState) -> tuple[Array, ASGDState]:
        """One step, after coupled weight decay.

        x ← (1 − lambd · eta) · x − eta · g
        ax ← ax + mu · (x − ax)
        eta ← lr / (1 + lambd · lr · t)^alpha
        mu ← 1 / max(1, t − t0)
        """
        t, lr, eta = state.step + 1, self.learning_rate, state.eta
        x, g = decay(x, g, lr, self.weight_decay, decoupled=False)
        x = (1 - self.lambd * eta) * x - eta * g
        ax = state.ax + state.mu * (x - state.ax)
        eta = np.asanyarray(lr / (1 + self.lambd * lr * t) ** self.alpha)
        mu = 1 / np.maximum(1, t - self.t0)
        return x, ASGDState(t, ax=ax, eta=eta, mu=mu)

    def point_to_evaluate(self, x: Array, state: ASGDState) -> Array:
        """The mean."""
        return state.ax

    DIALECTS: ClassVar[Dialects] = {"torch": {}}
