"""NAdam is Adam with Nesterov's momentum.

It steps along the average as that will be one step later, so the present gradient counts for more
than in Adam. The weight of the average starts at half of beta1 and rises toward it.

Dozat (2016), "Incorporating Nesterov Momentum into Adam".
"""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from refopt.arrays import Array, Exact, FirstMoment, SecondMoment, filled, floored, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.rules.weight_decay import decay
from refopt.state import State
from refopt.validation import DecayRate, NonNegative

WARM_UP_BASE = 0.96


@dataclass(frozen=True, eq=False, kw_only=True)
class NAdamState(State):
    """`exp_avg` is m; `exp_avg_sq` is v; `mu_product` is the number p, with a momentum_decay."""

    exp_avg: FirstMoment
    exp_avg_sq: SecondMoment
    mu_product: Exact | None = None


@register
@dataclass(frozen=True)
class NAdam(Rule[NAdamState]):
    """Nesterov-accelerated adaptive moment estimation.

    Args:
        betas: How much of m and of v survives a step.
        eps: Keeps the divisor away from zero.
        weight_decay: The strength of weight decay.
        momentum_decay: How fast mu rises toward beta1. With None, it is beta1 from the start.
        decoupled_decay: Shrink the parameter instead of adding to the gradient.

    >>> rule, x = NAdam(0.3, (0.5, 0.9), momentum_decay=None), np.array([1.0])
    >>> rule.step(x, np.array([7.0]), rule.init(x))[0]  # m_hat = g / 3 + g
    array([0.6])
    """

    learning_rate: NonNegative = 2e-3
    betas: tuple[DecayRate, DecayRate] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    momentum_decay: NonNegative | None = 4e-3
    _: KW_ONLY
    decoupled_decay: bool = False

    POINTWISE = True

    def init(self, x: Array) -> NAdamState:
        """The averages start at zero, and the product at one."""
        p = None if self.momentum_decay is None else filled((), 1.0)
        return NAdamState(exp_avg=zeros(x.shape), exp_avg_sq=zeros(x.shape), mu_product=p)

    def step(self, x: Array, g: Array, state: NAdamState) -> tuple[Array, NAdamState]:
        """One step, after weight decay.

        mu(t) = beta1 · (1 − 0.96^(t · momentum_decay) / 2)
        p ← p · mu(t)                           momentum_decay=None: mu(t) = beta1, p = beta1^t
        m ← beta1 · m + (1 − beta1) · g
        v ← beta2 · v + (1 − beta2) · g²        v_hat = v / (1 − beta2^t)
        m_hat = mu(t + 1) · m / (1 − p · mu(t + 1)) + (1 − mu(t)) · g / (1 − p)
        x ← x − lr · m_hat / (√v_hat + eps)
        """
        t, (beta1, beta2), lr = state.step + 1, self.betas, self.learning_rate
        x, g = decay(x, g, lr, self.weight_decay, self.decoupled_decay)
        mu, mu_next = self._mu(t), self._mu(t + 1)
        product = None if state.mu_product is None else state.mu_product * mu
        p = beta1**t if product is None else product
        m = beta1 * state.exp_avg + (1 - beta1) * g
        v = beta2 * state.exp_avg_sq + (1 - beta2) * g * g
        m_hat = mu_next * m / (1 - p * mu_next) + (1 - mu) * g / (1 - p)
        v_hat = v / (1 - beta2**t)
        x = x - lr * m_hat / floored(np.sqrt(v_hat) + self.eps)
        return x, NAdamState(t, exp_avg=m, exp_avg_sq=v, mu_product=product)

    def _mu(self, t: int) -> float:
        if self.momentum_decay is None:
            return self.betas[0]
        return self.betas[0] * (1 - WARM_UP_BASE ** (t * self.momentum_decay) / 2)

    DIALECTS: ClassVar[Dialects] = {
        "torch": {},
        "optax": {"momentum_decay": None, "decoupled_decay": True, "shared_step": True},
        "keras": {
            "learning_rate": 1e-3,
            "eps": 1e-7,
            "momentum_decay": 1.0,
            "decoupled_decay": True,
            "shared_step": True,
        },
    }
