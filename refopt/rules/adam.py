"""Adam divides a moving average of the gradient by the root of one of its square.

Both averages start at zero and so are too small at first, which bias correction undoes. A step
is then about as long as the learning rate, whatever the size of the gradient.

Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization";
Reddi et al. (2018), "On the Convergence of Adam and Beyond" (AMSGrad).
"""

from dataclasses import KW_ONLY, dataclass, field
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
class AdamState(State):
    """`exp_avg` is m; `exp_avg_sq` is v; `max_exp_avg_sq` is v_max, with amsgrad."""

    exp_avg: FirstMoment
    exp_avg_sq: SecondMoment
    max_exp_avg_sq: SecondMoment | None = None


@register
@dataclass(frozen=True)
class Adam(Rule[AdamState]):
    """Adaptive moment estimation.

    Args:
        betas: How much of m and of v survives a step.
        eps: Keeps the divisor away from zero.
        weight_decay: The strength of weight decay.
        bias_correction: Without it, c1 = c2 = 1.
        amsgrad: Divide by the largest v so far.
        lr_decay: Lowers the rate with each step of the parameter.
        decoupled_decay: Shrink the parameter instead of adding to the gradient.
        eps_hat: Add eps before v is corrected, which is to use eps / √c2.
        max_after_correction: With amsgrad, keep the largest v_hat instead of the largest v.
        eps_as_floor: Divide by max(√v_hat, eps).

    >>> rule, x = Adam(0.1), np.array([1.0, 1.0])
    >>> rule.step(x, np.array([3.0, -500.0]), rule.init(x))[0]  # m_hat = g, v_hat = g²
    array([0.9, 1.1])
    """

    betas: tuple[DecayRate, DecayRate] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = field(default=0.0, kw_only=True)
    bias_correction: bool = True
    _: KW_ONLY
    amsgrad: bool = False
    lr_decay: NonNegative = 0.0
    decoupled_decay: bool = False
    eps_hat: bool = False
    max_after_correction: bool = False
    eps_as_floor: bool = False

    POINTWISE = True

    def init(self, x: Array) -> AdamState:
        """All averages start at zero."""
        v_max = zeros(x.shape) if self.amsgrad else None
        m, v = zeros(x.shape), zeros(x.shape)
        return AdamState(exp_avg=m, exp_avg_sq=v, max_exp_avg_sq=v_max)

    def step(self, x: Array, g: Array, state: AdamState) -> tuple[Array, AdamState]:
        """One step, after weight decay.

        lr = learning_rate / (1 + (t − 1) · lr_decay)
        m ← beta1 · m + (1 − beta1) · g         c1 = 1 − beta1^t
        v ← beta2 · v + (1 − beta2) · g²        c2 = 1 − beta2^t
        m_hat = m / c1
        v_hat = v / c2         amsgrad: v_max ← max(v_max, v), v_hat = v_max / c2
        x ← x − lr · m_hat / (√v_hat + eps)
        """
        t, (beta1, beta2) = state.step + 1, self.betas
        m, v, v_max = state.exp_avg, state.exp_avg_sq, state.max_exp_avg_sq
        lr = self.learning_rate / (1 + (t - 1) * self.lr_decay)
        x, g = decay(x, g, lr, self.weight_decay, self.decoupled_decay)
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        c1, c2 = (1 - beta1**t, 1 - beta2**t) if self.bias_correction else (1.0, 1.0)
        m_hat, v_hat = m / c1, v / c2
        if v_max is not None and self.max_after_correction:
            v_hat = v_max = np.maximum(v_max, v_hat)
        elif v_max is not None:
            v_max = np.maximum(v_max, v)
            v_hat = v_max / c2
        eps = self.eps / np.sqrt(c2) if self.eps_hat else self.eps
        guard = np.maximum if self.eps_as_floor else np.add
        x = x - lr * m_hat / floored(guard(np.sqrt(v_hat), eps))
        return x, AdamState(t, exp_avg=m, exp_avg_sq=v, max_exp_avg_sq=v_max)

    DIALECTS: ClassVar[Dialects] = {
        "torch": {},
        "optax": {"max_after_correction": True, "shared_step": True},
        "mlx": {"bias_correction": False, "shared_step": True},
        "keras": {"eps": 1e-7, "eps_hat": True, "decoupled_decay": True, "shared_step": True},
        "burn": {"eps": 1e-5},
        "luma": {"shared_step": True},
    }
