"""RAdam is Adam with a built-in warm-up.

Adam's divisor comes from only a few gradients at first, and so is unreliable. RAdam estimates how
many gradients that is. Up to five, it steps along the average and does not divide. After that it
takes Adam's step, shortened by a factor that slowly rises to one.

Liu et al. (2020), "On the Variance of the Adaptive Learning Rate and Beyond".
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

THRESHOLD = 5  # the paper has 4, but its own code, PyTorch and optax all have this


@dataclass(frozen=True, eq=False, kw_only=True)
class RAdamState(State):
    """`exp_avg` is m; `exp_avg_sq` is v."""

    exp_avg: FirstMoment
    exp_avg_sq: SecondMoment


@register
@dataclass(frozen=True)
class RAdam(Rule[RAdamState]):
    """Rectified Adam.

    Args:
        betas: How much of m and of v survives a step.
        eps: Keeps the divisor away from zero.
        weight_decay: The strength of weight decay.
        decoupled_decay: Shrink the parameter instead of adding to the gradient.
        eps_hat: Add eps before v is corrected, which is to use eps / √c2.

    >>> rule, x = RAdam(0.1), np.array([1.0, 1.0])
    >>> rule.step(x, np.array([3.0, -5.0]), rule.init(x))[0]  # rho = 1, so this is SGD's step
    array([0.7, 1.5])
    """

    betas: tuple[DecayRate, DecayRate] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    _: KW_ONLY
    decoupled_decay: bool = False
    eps_hat: bool = True

    POINTWISE = True

    def init(self, x: Array) -> RAdamState:
        """Both averages start at zero."""
        return RAdamState(exp_avg=zeros(x.shape), exp_avg_sq=zeros(x.shape))

    def step(self, x: Array, g: Array, state: RAdamState) -> tuple[Array, RAdamState]:
        """One step, after weight decay.

        m ← beta1 · m + (1 − beta1) · g         m_hat = m / (1 − beta1^t)
        v ← beta2 · v + (1 − beta2) · g²        c2 = 1 − beta2^t
        rho_inf = 2 / (1 − beta2) − 1           rho = rho_inf − 2 · t · beta2^t / c2
        r² = (rho − 4) · (rho − 2) · rho_inf / ((rho_inf − 4) · (rho_inf − 2) · rho)
        x ← x − lr · r · m_hat · √c2 / (√v + eps)       if rho > 5
        x ← x − lr · m_hat                              otherwise
        """
        t, (beta1, beta2), lr = state.step + 1, self.betas, self.learning_rate
        x, g = decay(x, g, lr, self.weight_decay, self.decoupled_decay)
        m = beta1 * state.exp_avg + (1 - beta1) * g
        v = beta2 * state.exp_avg_sq + (1 - beta2) * g * g
        m_hat, c2 = m / (1 - beta1**t), 1 - beta2**t
        rho_inf, rho = 2 / (1 - beta2) - 1, effective_count(beta2, t)
        if rho > THRESHOLD:
            r = np.sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
            eps = self.eps / np.sqrt(c2) if self.eps_hat else self.eps
            x = x - lr * r * m_hat / floored(np.sqrt(v / c2) + eps)
        else:
            x = x - lr * m_hat
        return x, RAdamState(t, exp_avg=m, exp_avg_sq=v)

    DIALECTS: ClassVar[Dialects] = {
        "torch": {},
        "optax": {"eps_hat": False, "shared_step": True},
    }


def effective_count(beta: float, t: int) -> float:
    """rho: how many gradients a plain mean would have, if their mean age were that in v.

    Early on, the two terms of the paper's formula are large and nearly equal. The mean age itself
    gives the same number without that cancellation.

    >>> [round(float(effective_count(0.999, t)), 3) for t in (1, 5, 6, 100_000)]
    [1.0, 4.996, 5.994, 1999.0]
    """
    if t * (1 - beta) > 1:
        return 2 / (1 - beta) - 1 - 2 * t * beta**t / (1 - beta**t)
    ages = np.arange(t)
    weights = beta**ages
    return 1 + 2 * np.sum(ages * weights) / np.sum(weights)
