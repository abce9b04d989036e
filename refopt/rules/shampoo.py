"""Shampoo evens out a matrix's gradient over all directions, from the left and from the right.

Adam scales each element on its own, so it cannot see that rows or columns move together. Shampoo
averages g·gᵀ and gᵀ·g, and multiplies the momentum by an inverse root of each. The step keeps that
direction and takes the length of Adam's step, which is called grafting.

Gupta et al. (2018), "Shampoo: Preconditioned Stochastic Tensor Optimization";
Shi et al. (2023), "A Distributed Data-Parallel PyTorch Implementation of the Distributed Shampoo
Optimizer for Training Neural Networks At-Scale" (averages, momentum and grafting).
"""

from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar

import numpy as np

from refopt.arrays import Array, Exact, FirstMoment, SecondMoment, floored, ratio, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.rules.kronecker import (
    accumulated,
    between,
    eigenpairs,
    first_matrices,
    is_turn,
    layout_of,
)
from refopt.rules.weight_decay import decay
from refopt.state import State
from refopt.validation import Count, DecayRate, NonNegative, PositiveCount


@dataclass(frozen=True, eq=False, kw_only=True)
class ShampooState(State):
    """`exp_avg` is m; `exp_avg_sq` is v; `left_statistics` and `right_statistics` are L and R;
    `left_root` and `right_root` are P_L and P_R."""

    exp_avg: FirstMoment
    exp_avg_sq: SecondMoment | None = None
    left_statistics: Exact | None = None
    right_statistics: Exact | None = None
    left_root: Exact | None = None
    right_root: Exact | None = None


@register
@dataclass(frozen=True)
class Shampoo(Rule[ShampooState]):
    """Momentum between two inverse roots, at the length of Adam's step.

    A tensor of more than two axes is a matrix with one row per index of its first axis. A
    parameter with no side to precondition, such as a vector or a scalar, steps along a itself.

    Args:
        beta1: How much of m survives a step.
        beta2: How much of L, R and v survives a step. With None they are sums, and c2 = 1.
        eps: Keeps the divisor of a away from zero.
        weight_decay: The strength of weight decay.
        precondition_frequency: The number of steps from one turn to the next. Step 1 is a turn.
        max_precondition_dim: A longer side is not preconditioned.
        precondition_vectors: Treat a vector as one column, which has a left side.
        batch_axes: This many first axes count matrices that step on their own, as experts do.
        damping: This share of the largest eigenvalue is added to each.
        matrix_eps: This is added to each eigenvalue too.
        graft: Without it, d keeps its own length.
        bias_correction: Without it, c1 = c2 = 1. With beta1 = 0 too, a is RMSprop's step.
        decoupled_decay: Shrink the parameter instead of adding to the gradient.

    >>> rule, x = Shampoo(0.1), np.zeros((2, 2))
    >>> g = np.array([[2.0, 1.0], [1.0, 2.0]])  # it stretches (1, 1) three times as much as (1, −1)
    >>> abs(rule.step(x, g, rule.init(x))[0]).round(3)  # the step treats both alike
    array([[0.141, 0.   ],
           [0.   , 0.141]])
    """

    beta1: DecayRate = 0.9
    beta2: DecayRate | None = 0.99
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    _: KW_ONLY
    precondition_frequency: PositiveCount = 10
    max_precondition_dim: Count = 10_000
    precondition_vectors: bool = False
    batch_axes: Count = 0
    damping: NonNegative = 1e-6
    matrix_eps: NonNegative = 1e-30
    graft: bool = True
    bias_correction: bool = True
    decoupled_decay: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cautious_decay and not self.decoupled_decay:
            raise ValueError(
                "Shampoo: cautious_decay needs decoupled_decay, since a decay that is part of the "
                "statistics cannot be left out for single elements"
            )

    def init(self, x: Array) -> ShampooState:
        """The averages start at zero, and the roots as the identity."""
        layout = layout_of(self, x.shape)
        v = zeros(x.shape) if self.graft or not layout.sides else None
        return ShampooState(exp_avg=zeros(x.shape), exp_avg_sq=v, **first_matrices(layout, "root"))

    def step(self, x: Array, g: Array, state: ShampooState) -> tuple[Array, ShampooState]:
        """One step, after weight decay. ‖·‖ is the Frobenius norm.

        m ← beta1 · m + (1 − beta1) · g         c1 = 1 − beta1^t
        v ← beta2 · v + (1 − beta2) · g²        c2 = 1 − beta2^t
        L ← beta2 · L + (1 − beta2) · g·gᵀ
        R ← beta2 · R + (1 − beta2) · gᵀ·g
        on a turn, with δ = matrix_eps + damping · that side's largest eigenvalue:
            P_L ← (L / c2 + δ · I)^(−1/4)       with one side only, the power is −1/2
            P_R ← (R / c2 + δ · I)^(−1/4)
        d = P_L · (m / c1) · P_R
        a = (m / c1) / (√(v / c2) + eps)
        x ← x − lr · d · ‖a‖ / ‖d‖
        """
        t, lr, beta1, beta2 = state.step + 1, self.learning_rate, self.beta1, self.beta2
        layout, v = layout_of(self, x.shape), state.exp_avg_sq
        x, g = decay(x, g, lr, self.weight_decay, self.decoupled_decay)
        kept, gain = (1.0, 1.0) if beta2 is None else (beta2, 1 - beta2)
        c1 = 1 - beta1**t if self.bias_correction else 1.0
        c2 = 1 - beta2**t if self.bias_correction and beta2 is not None else 1.0
        m = beta1 * state.exp_avg + (1 - beta1) * g
        if v is not None:
            v = kept * v + gain * g * g
            a = m / c1 / floored(np.sqrt(v / c2) + self.eps)
        state = replace(state, step=t, exp_avg=m, exp_avg_sq=v)
        if not layout.sides:
            return x - lr * a, state
        g = g.reshape(layout.shape)
        left, right = accumulated(state.left_statistics, state.right_statistics, g, kept, gain)
        state = replace(state, left_statistics=left, right_statistics=right)
        if is_turn(t, self.precondition_frequency):
            power = 1 / (2 * len(layout.sides))
            left_root = None if left is None else self.inverse_root(left / c2, power)
            right_root = None if right is None else self.inverse_root(right / c2, power)
            state = replace(state, left_root=left_root, right_root=right_root)
        d = between(state.left_root, m.reshape(layout.shape) / c1, state.right_root)
        if self.graft:
            d = d * ratio(_frobenius(a.reshape(layout.shape)), _frobenius(d), at_zero=0.0)
        return x - lr * d.reshape(x.shape), state

    def inverse_root(self, statistics: Array, power: float) -> Array:
        """The damped matrix to the power −`power`. An eigenvalue that is still 0 stays 0."""
        values, vectors = eigenpairs(statistics)
        values = np.maximum(values, 0)  # only rounding makes one negative
        values = values + self.damping * values[..., :1] + self.matrix_eps
        return vectors * ratio(1.0, values**power, at_zero=0.0) @ vectors.mT

    DIALECTS: ClassVar[Dialects] = {
        # It has the plain form of Gupta et al.
        "pytorch_optimizer": {
            "beta1": 0.0,
            "beta2": None,
            "precondition_frequency": 1,
            "precondition_vectors": True,
            "damping": 0.0,
            "matrix_eps": 1e-6,
            "graft": False,
            "decoupled_decay": False,
        },
    }


def _frobenius(a: Array) -> Array:
    return np.sqrt(np.sum(a * a, axis=(-2, -1), keepdims=True))
