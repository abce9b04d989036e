"""Adan is Adam that also follows how the gradient changes from step to step.

Nesterov's momentum takes the gradient at a point ahead. Adan estimates that gradient from the
difference between the last two, and keeps an average of those differences too.

Xie et al. (2022), "Adan: Adaptive Nesterov Momentum Algorithm for Faster Optimizing Deep Models".
"""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from refopt.arrays import Array, FirstMoment, SecondMoment, floored, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.state import State
from refopt.validation import DecayRate, NonNegative


@dataclass(frozen=True, eq=False, kw_only=True)
class AdanState(State):
    """`exp_avg` is m; `exp_avg_diff` is v; `exp_avg_sq` is n; `previous_grad` is the last g."""

    exp_avg: FirstMoment
    exp_avg_diff: FirstMoment
    exp_avg_sq: SecondMoment
    previous_grad: FirstMoment


@register
@dataclass(frozen=True)
class Adan(Rule[AdanState]):
    """Adaptive Nesterov momentum.

    Args:
        betas: How much of m, of v and of n survives a step. The paper's β are 1 minus these.
        eps: Keeps the divisor away from zero.
        weight_decay: The strength of weight decay, which never goes through the gradient.
        eps_root: Is added under the root.
        proximal_decay: Without it, x shrinks before the step, as in AdamW.
        complement_weight: Weigh the differences by 1 − beta2 and not by beta2.

    >>> rule, x = Adan(0.1, weight_decay=2.5), np.array([1.0, 1.0])
    >>> rule.step(x, np.array([3.0, -500.0]), rule.init(x))[0]  # (1 ∓ 0.1) / 1.25
    array([0.72, 0.88])
    """

    betas: tuple[DecayRate, DecayRate, DecayRate] = (0.98, 0.92, 0.99)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    _: KW_ONLY
    eps_root: NonNegative = 0.0
    proximal_decay: bool = True
    complement_weight: bool = False

    POINTWISE = True

    def init(self, x: Array) -> AdanState:
        """All of them start at zero."""
        zero = zeros(x.shape)
        return AdanState(exp_avg=zero, exp_avg_diff=zero, exp_avg_sq=zero, previous_grad=zero)

    def step(self, x: Array, g: Array, state: AdanState) -> tuple[Array, AdanState]:
        """One step.

        change = g − previous_grad, or 0 if t = 1
        m ← beta1 · m + (1 − beta1) · g                         c1 = 1 − beta1^t
        v ← beta2 · v + (1 − beta2) · change                    c2 = 1 − beta2^t
        n ← beta3 · n + (1 − beta3) · (g + beta2 · change)²     c3 = 1 − beta3^t
        u = (m / c1 + beta2 · v / c2) / (√(n / c3) + eps)
        x ← (x − lr · u) / (1 + lr · weight_decay)
        """
        t, lr, (beta1, beta2, beta3) = state.step + 1, self.learning_rate, self.betas
        weight = 1 - beta2 if self.complement_weight else beta2
        change = g - state.previous_grad if t > 1 else zeros(g.shape)
        ahead = g + weight * change
        m = beta1 * state.exp_avg + (1 - beta1) * g
        v = beta2 * state.exp_avg_diff + (1 - beta2) * change
        n = beta3 * state.exp_avg_sq + (1 - beta3) * ahead * ahead
        m_hat, v_hat, n_hat = m / (1 - beta1**t), v / (1 - beta2**t), n / (1 - beta3**t)
        u = (m_hat + weight * v_hat) / floored(np.sqrt(n_hat + self.eps_root) + self.eps)
        if self.proximal_decay:
            x = (x - lr * u) / (1 + lr * self.weight_decay)
        else:
            x = (1 - lr * self.weight_decay) * x - lr * u
        return x, AdanState(t, exp_avg=m, exp_avg_diff=v, exp_avg_sq=n, previous_grad=g)

    DIALECTS: ClassVar[Dialects] = {
        "optax": {
            "eps_root": 1e-8,
            "proximal_decay": False,
            "complement_weight": True,
            "shared_step": True,
        }
    }
