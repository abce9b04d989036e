"""Adamax is Adam with a decaying maximum in place of the root mean square.

The maximum is right from the first gradient on, so only the mean needs bias correction. One
large gradient shortens the steps at once and is forgotten slowly.

Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization", section 7.1.
"""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from refopt.arrays import Array, FirstMoment, SecondMoment, floored, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.rules.weight_decay import decay
from refopt.state import State
from refopt.validation import DecayRate, NonNegative


@dataclass(frozen=True, eq=False, kw_only=True)
class AdamaxState(State):
    """`exp_avg` is m; `exp_inf` is u."""

    exp_avg: FirstMoment
    exp_inf: SecondMoment


@register
@dataclass(frozen=True)
class Adamax(Rule[AdamaxState]):
    """Adam in the maximum norm.

    Args:
        betas: How much of m and of u survives a step.
        eps: Keeps the divisor away from zero.
        weight_decay: The strength of weight decay.
        bias_correction: Without it, c1 = 1.
        decoupled_decay: Shrink the parameter instead of adding to the gradient.
        eps_outside_max: Keep eps out of u, and divide by u + eps.

    >>> rule, x = Adamax(0.1), np.array([1.0])
    >>> rule.step(x, np.array([3.0]), rule.init(x))[0]  # m / c1 = 3, u = 3
    array([0.9])
    """

    learning_rate: NonNegative = 2e-3
    betas: tuple[DecayRate, DecayRate] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    bias_correction: bool = True
    decoupled_decay: bool = False
    eps_outside_max: bool = False

    POINTWISE = True

    def init(self, x: Array) -> AdamaxState:
        """Both moments start at zero."""
        return AdamaxState(exp_avg=zeros(x.shape), exp_inf=zeros(x.shape))

    def step(self, x: Array, g: Array, state: AdamaxState) -> tuple[Array, AdamaxState]:
        """One step, after weight decay.

        m ← beta1 · m + (1 − beta1) · g         c1 = 1 − beta1^t
        u ← max(beta2 · u, |g| + eps)
        x ← x − lr · (m / c1) / u
        """
        t, lr, (beta1, beta2) = state.step + 1, self.learning_rate, self.betas
        eps_inside, eps_outside = (0.0, self.eps) if self.eps_outside_max else (self.eps, 0.0)
        x, g = decay(x, g, lr, self.weight_decay, self.decoupled_decay)
        m = beta1 * state.exp_avg + (1 - beta1) * g
        u = np.maximum(beta2 * state.exp_inf, np.abs(g) + eps_inside)
        c1 = 1 - beta1**t if self.bias_correction else 1.0
        x = x - lr * (m / c1) / floored(u + eps_outside)
        return x, AdamaxState(t, exp_avg=m, exp_inf=u)

    DIALECTS: ClassVar[Dialects] = {
        "torch": {},
        "optax": {"shared_step": True},
        "mlx": {"bias_correction": False, "eps_outside_max": True},
        "keras": {
            "learning_rate": 1e-3,
            "eps": 1e-7,
            "eps_outside_max": True,
            "decoupled_decay": True,
            "shared_step": True,
        },
    }
