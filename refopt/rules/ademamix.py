"""AdEMAMix is AdamW with a second average of the gradient, which remembers thousands of steps.

One average cannot both follow the latest gradients and keep the old ones, so the step mixes a fast
and a slow one. Early gradients would mislead for a long time. The slow average's weight and its
memory can therefore grow over a warm-up.

Pagliardini et al. (2024), "The AdEMAMix Optimizer: Better, Faster, Older".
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
from refopt.validation import DecayRate, NonNegative, Positive


@dataclass(frozen=True, eq=False, kw_only=True)
class AdEMAMixState(State):
    """`exp_avg` is m; `exp_avg_slow` is m_slow; `exp_avg_sq` is v."""

    exp_avg: FirstMoment
    exp_avg_slow: FirstMoment
    exp_avg_sq: SecondMoment


@register
@dataclass(frozen=True)
class AdEMAMix(Rule[AdEMAMixState]):
    """A mixture of two moving averages.

    Args:
        betas: How much of m, of v and of m_slow survives a step.
        alpha: The weight of m_slow.
        eps: Keeps the divisor away from zero.
        weight_decay: The strength of decoupled weight decay.
        alpha_warmup: The number of steps in which the weight rises from 0 to alpha.
        beta3_warmup: The number of steps in which the half-life of m_slow rises from that of
            beta1 to that of beta3.

    >>> rule, x = AdEMAMix(0.1, betas=(0.9, 0.999, 0.99)), np.array([1.0, 1.0])
    >>> rule.step(x, np.array([3.0, -500.0]), rule.init(x))[0]  # m_hat = g, m_slow = 0.01 · g
    array([0.895, 1.105])
    """

    betas: tuple[DecayRate, DecayRate, DecayRate] = (0.9, 0.999, 0.9999)
    alpha: NonNegative = 5.0
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    _: KW_ONLY
    alpha_warmup: Positive | None = None
    beta3_warmup: Positive | None = None

    POINTWISE = True

    def init(self, x: Array) -> AdEMAMixState:
        """All averages start at zero."""
        zero = zeros(x.shape)
        return AdEMAMixState(exp_avg=zero, exp_avg_slow=zero, exp_avg_sq=zero)

    def step(self, x: Array, g: Array, state: AdEMAMixState) -> tuple[Array, AdEMAMixState]:
        """One step, after decoupled weight decay.

        while t < alpha_warmup, alpha is replaced by alpha · t / alpha_warmup
        while p = t / beta3_warmup < 1, beta3 is replaced by the decay whose
            half-life is (1 − p) · half_life(beta1) + p · half_life(beta3)
        m ← beta1 · m + (1 − beta1) · g                 c1 = 1 − beta1^t
        v ← beta2 · v + (1 − beta2) · g²                c2 = 1 − beta2^t
        m_slow ← beta3 · m_slow + (1 − beta3) · g
        x ← x − lr · (m / c1 + alpha · m_slow) / (√(v / c2) + eps)
        """
        t, lr, alpha = state.step + 1, self.learning_rate, self.alpha
        beta1, beta2, beta3 = self.betas
        if self.alpha_warmup and t < self.alpha_warmup:
            alpha = alpha * t / self.alpha_warmup
        if self.beta3_warmup and t < self.beta3_warmup:
            beta3 = decay_between(beta1, beta3, t / self.beta3_warmup)
        x, g = decay(x, g, lr, self.weight_decay, decoupled=True)
        m = beta1 * state.exp_avg + (1 - beta1) * g
        v = beta2 * state.exp_avg_sq + (1 - beta2) * g * g
        m_slow = beta3 * state.exp_avg_slow + (1 - beta3) * g
        m_hat, v_hat = m / (1 - beta1**t), v / (1 - beta2**t)
        x = x - lr * (m_hat + alpha * m_slow) / floored(np.sqrt(v_hat) + self.eps)
        return x, AdEMAMixState(t, exp_avg=m, exp_avg_slow=m_slow, exp_avg_sq=v)

    DIALECTS: ClassVar[Dialects] = {"optax": {"shared_step": True}}


def half_life(beta: float) -> float:
    """The number of steps after which an average with this decay has forgotten half."""
    return -1 / np.log2(beta) if beta else 0.0


def decay_between(first: float, last: float, progress: float) -> float:
    """The decay whose half-life has come this share of the way from the first's to the last's."""
    steps = (1 - progress) * half_life(first) + progress * half_life(last)
    return 0.5 ** (1 / steps) if steps else 0.0
