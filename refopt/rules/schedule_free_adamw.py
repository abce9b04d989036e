"""Schedule-free AdamW averages its points instead of lowering its rate.

A point z takes steps at a constant rate, and x is a weighted average of all z so far. Gradients
are taken at y, which lies between the two. The parameter is always y, and the result is x, which
`evaluation_parameters` returns. The length of the run need not be known in advance.

Defazio et al. (2024), "The Road Less Scheduled".
"""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from refopt.arrays import Array, Exact, SecondMoment, Weights, floored, ratio, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.state import State
from refopt.validation import DecayRate, NonNegative


@dataclass(frozen=True, eq=False, kw_only=True)
class ScheduleFreeAdamWState(State):
    """`z` is z; `exp_avg_sq` is v; `lr_max` is the largest rate so far; `points_averaged` is n.

    n is the sum of the weights in x, divided by the latest weight. At a constant rate it grows by
    exactly 1 in each step, so float32 holds it well, where the sum itself would drift.
    """

    z: Weights
    exp_avg_sq: SecondMoment
    lr_max: Exact
    points_averaged: Exact


@register
@dataclass(frozen=True)
class ScheduleFreeAdamW(Rule[ScheduleFreeAdamWState]):
    """AdamW with an average of its points in place of momentum and of a falling rate.

    Args:
        betas: y = beta1 · x + (1 − beta1) · z, and beta2 is how much of v survives a step.
        eps: Keeps the divisor away from zero.
        weight_decay: The strength of decoupled weight decay, which is taken at y.
        warmup_steps: The number of steps in which the rate rises to its full value.
        r: Above 0, later points weigh more in x.
        weight_lr_power: Above 0, the points of a warm-up weigh less in x.

    >>> rule, y, g = ScheduleFreeAdamW(0.1), np.array([1.0]), np.array([3.0])
    >>> y, state = rule.step(y, g, rule.init(y))
    >>> y, state = rule.step(y, g, state)
    >>> state.z, y, rule.evaluation_parameters(y, state)  # x is the mean of 0.9 and 0.8
    (array([0.8]), array([0.845]), array([0.85]))
    """

    learning_rate: NonNegative = 0.0025
    betas: tuple[DecayRate, DecayRate] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    warmup_steps: NonNegative = 0.0
    _: KW_ONLY
    r: NonNegative = 0.0
    weight_lr_power: NonNegative = 2.0

    POINTWISE = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.betas[0]:
            raise ValueError(
                "ScheduleFreeAdamW: betas[0] must be above 0, or the parameter keeps nothing "
                "of the average that is to be evaluated"
            )

    def init(self, x: Array) -> ScheduleFreeAdamWState:
        """z starts as the parameter, and all else at zero."""
        return ScheduleFreeAdamWState(
            z=x, exp_avg_sq=zeros(x.shape), lr_max=zeros(()), points_averaged=zeros(())
        )

    def step(
        self, x: Array, g: Array, state: ScheduleFreeAdamWState
    ) -> tuple[Array, ScheduleFreeAdamWState]:
        """One step of the parameter y. The average x is not stored, since y and z determine it.

        lr = learning_rate · min(1, t / warmup_steps)       lr_max ← max(lr_max, lr)
        weight = t^r · lr_max^weight_lr_power
        n ← n · (the previous weight / weight) + 1          c = 1 / n
        v ← beta2 · v + (1 − beta2) · g²                    c2 = 1 − beta2^t
        u = g / (√(v / c2) + eps) + weight_decay · y
        z ← z − lr · u
        x ← (1 − c) · x + c · z
        y ← beta1 · x + (1 − beta1) · z
        """
        t, y, (beta1, beta2) = state.step + 1, x, self.betas
        lr = self.learning_rate * (t / self.warmup_steps if t < self.warmup_steps else 1)
        lr_max = np.maximum(state.lr_max, lr)
        by_rate = ratio(state.lr_max, lr_max, at_zero=1.0) ** self.weight_lr_power
        n = state.points_averaged * by_rate * (1 - 1 / t) ** self.r + 1
        c = 1 / n
        v = beta2 * state.exp_avg_sq + (1 - beta2) * g * g
        u = g / floored(np.sqrt(v / (1 - beta2**t)) + self.eps) + self.weight_decay * y
        y = y + c * (state.z - y) - (1 - beta1 * (1 - c)) * lr * u
        z = state.z - lr * u
        return y, ScheduleFreeAdamWState(t, z=z, exp_avg_sq=v, lr_max=lr_max, points_averaged=n)

    def point_to_evaluate(self, x: Array, state: ScheduleFreeAdamWState) -> Array:
        """The average, which lies beyond y as seen from z."""
        y, beta1 = x, self.betas[0]
        return y + (1 - beta1) / beta1 * (y - state.z)

    DIALECTS: ClassVar[Dialects] = {
        "optax": {"shared_step": True},
        "keras": {"weight_lr_power": 0.0, "shared_step": True},
    }
