"""AdaBelief is Adam that divides by how much the gradient varies, and not by how large it is.

It takes the average m as a prediction of the gradient. Where gradients keep to the prediction it
takes long steps, and where they scatter around it, short ones.

Zhuang et al. (2020), "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed Gradients".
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
class AdaBeliefState(State):
    """`exp_avg` is m; `exp_avg_var` is s."""

    exp_avg: FirstMoment
    exp_avg_var: SecondMoment


@register
@dataclass(frozen=True)
class AdaBelief(Rule[AdaBeliefState]):
    """Steps by the mean of the gradient over its standard deviation.

    Args:
        betas: How much of m and of s survives a step.
        eps: Keeps the divisor away from zero. It is also added under the root, so it compares
            with the square of Adam's eps.
        weight_decay: The strength of weight decay.
        eps_root: What is added to s in each step, if that is not eps.
        decoupled_decay: Shrink the parameter instead of adding to the gradient.

    >>> rule, x = AdaBelief(0.09), np.array([1.0, 1.0])
    >>> rule.step(x, np.array([3.0, -500.0]), rule.init(x))[0]  # g − m = 0.9 · g
    array([0.9, 1.1])
    """

    betas: tuple[DecayRate, DecayRate] = (0.9, 0.999)
    eps: NonNegative = 1e-16
    weight_decay: NonNegative = 0.0
    _: KW_ONLY
    eps_root: NonNegative | None = None
    decoupled_decay: bool = True

    POINTWISE = True

    def init(self, x: Array) -> AdaBeliefState:
        """Both averages start at zero."""
        return AdaBeliefState(exp_avg=zeros(x.shape), exp_avg_var=zeros(x.shape))

    def step(self, x: Array, g: Array, state: AdaBeliefState) -> tuple[Array, AdaBeliefState]:
        """One step, after weight decay.

        m ← beta1 · m + (1 − beta1) · g                     c1 = 1 − beta1^t
        s ← beta2 · s + (1 − beta2) · (g − m)² + eps        c2 = 1 − beta2^t
        x ← x − lr · (m / c1) / (√(s / c2) + eps)
        """
        t, lr, (beta1, beta2) = state.step + 1, self.learning_rate, self.betas
        eps_root = self.eps if self.eps_root is None else self.eps_root
        x, g = decay(x, g, lr, self.weight_decay, self.decoupled_decay)
        m = beta1 * state.exp_avg + (1 - beta1) * g
        surprise = g - m
        s = beta2 * state.exp_avg_var + (1 - beta2) * surprise * surprise + eps_root
        m_hat, s_hat = m / (1 - beta1**t), s / (1 - beta2**t)
        x = x - lr * m_hat / floored(np.sqrt(s_hat) + self.eps)
        return x, AdaBeliefState(t, exp_avg=m, exp_avg_var=s)

    DIALECTS: ClassVar[Dialects] = {"optax": {"eps_root": 1e-16, "shared_step": True}}
