"""LAMB takes Adam's direction, and moves each tensor by the same share of its own norm.

At the high rates that large batches allow, one tensor with small weights can ruin a run. Here no
tensor changes by more than the share lr in one step.

You et al. (2020), "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes".
"""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from refopt.arrays import Array, FirstMoment, SecondMoment, floored, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.rules.trust_ratio import tensor_norm, trust_ratio
from refopt.state import State
from refopt.validation import DecayRate, NonNegative


@dataclass(frozen=True, eq=False, kw_only=True)
class LAMBState(State):
    """`exp_avg` is m; `exp_avg_sq` is v."""

    exp_avg: FirstMoment
    exp_avg_sq: SecondMoment


@register
@dataclass(frozen=True)
class LAMB(Rule[LAMBState]):
    """Layer-wise adaptive moments for large batches.

    Args:
        betas: How much of m and of v survives a step.
        eps: Keeps the divisor away from zero.
        weight_decay: The weight of the parameter in the direction.
        decoupled_decay: Shrink the parameter first, and leave it out of the direction.

    >>> rule, x = LAMB(0.1), np.array([3.0, 4.0])
    >>> rule.step(x, np.array([0.0, 700.0]), rule.init(x))[0]  # a tenth of ‖x‖ = 5
    array([3. , 3.5])
    """

    betas: tuple[DecayRate, DecayRate] = (0.9, 0.999)
    eps: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0
    _: KW_ONLY
    decoupled_decay: bool = False

    def init(self, x: Array) -> LAMBState:
        """Both averages start at zero."""
        return LAMBState(exp_avg=zeros(x.shape), exp_avg_sq=zeros(x.shape))

    def step(self, x: Array, g: Array, state: LAMBState) -> tuple[Array, LAMBState]:
        """One step. A norm is over the whole tensor.

        m ← beta1 · m + (1 − beta1) · g         m_hat = m / (1 − beta1^t)
        v ← beta2 · v + (1 − beta2) · g²        v_hat = v / (1 − beta2^t)
        u = m_hat / (√v_hat + eps) + weight_decay · x
        trust = ‖x‖ / ‖u‖                       1 if either norm is 0
        x ← x − lr · trust · u
        """
        t, (beta1, beta2), lr = state.step + 1, self.betas, self.learning_rate
        m = beta1 * state.exp_avg + (1 - beta1) * g
        v = beta2 * state.exp_avg_sq + (1 - beta2) * g * g
        m_hat, v_hat = m / (1 - beta1**t), v / (1 - beta2**t)
        u = m_hat / floored(np.sqrt(v_hat) + self.eps)
        if self.decoupled_decay:
            x = (1 - lr * self.weight_decay) * x
        else:
            u = u + self.weight_decay * x
        trust = trust_ratio(tensor_norm(x), tensor_norm(u))
        x = x - lr * trust * u
        return x, LAMBState(t, exp_avg=m, exp_avg_sq=v)

    DIALECTS: ClassVar[Dialects] = {
        "optax": {"shared_step": True},
        "keras": {"eps": 1e-7, "decoupled_decay": True, "shared_step": True},
    }
