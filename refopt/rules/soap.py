"""SOAP runs Adam in the coordinates that Shampoo's statistics suggest.

The eigenvectors of the averages of g·gᵀ and gᵀ·g are directions in which the gradient varies
independently, and that is where Adam's scaling of each element works best. The directions change
slowly and are refreshed only now and then, while Adam adapts their scales in every step.

Vyas et al. (2024), "SOAP: Improving and Stabilizing Shampoo using Adam".
"""

from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar

import numpy as np

from refopt.arrays import Array, Exact, FirstMoment, SecondMoment, floored, zeros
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
class SOAPState(State):
    """`exp_avg` is m and `exp_avg_sq` is v, both in the rotated coordinates; `left_statistics` and
    `right_statistics` are L and R; `left_basis` and `right_basis` are Q_L and Q_R."""

    # In the parameter's own coordinates, the rounding of a narrow m would spread to directions
    # in which v is tiny, and make huge steps there.
    exp_avg: FirstMoment
    exp_avg_sq: SecondMoment
    left_statistics: Exact | None = None
    right_statistics: Exact | None = None
    left_basis: Exact | None = None
    right_basis: Exact | None = None


@register
@dataclass(frozen=True)
class SOAP(Rule[SOAPState]):
    """Adam in the eigenbasis of Shampoo's statistics.

    A tensor of more than two axes is a matrix with one row per index of its first axis. A side
    that is not preconditioned has the identity as its basis, so a vector or a scalar gets AdamW.

    As in the paper's own code, the first step only finds the bases, and moves no parameter.

    Args:
        betas: How much of m and of v survives a step.
        eps: Keeps the divisor away from zero.
        weight_decay: The strength of decoupled weight decay.
        shampoo_beta: How much of L and R survives a step. None stands for beta2.
        precondition_frequency: The number of steps from one turn to the next. Step 1 is a turn.
        max_precondition_dim: A longer side is not preconditioned.
        precondition_vectors: Treat a vector as one column, which has a left side.
        batch_axes: This many first axes count matrices that step on their own, as experts do.
        bias_correction: Without it, c1 = c2 = 1.
        eps_hat: Add eps before v is corrected, which is to use eps / √c2.
        decay_last: Shrink the parameter after its move and not before.

    >>> rule, x = SOAP(0.1), np.zeros((2, 2))
    >>> g = np.array([[2.0, 1.0], [1.0, 2.0]])  # it stretches (1, 1) three times as much as (1, −1)
    >>> x, state = rule.step(x, g, rule.init(x))
    >>> abs(rule.step(x, g, state)[0]).round(3)  # the step treats both alike
    array([[0.1, 0. ],
           [0. , 0.1]])
    """

    learning_rate: NonNegative = 3e-3
    betas: tuple[DecayRate, DecayRate] = (0.95, 0.95)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.01
    _: KW_ONLY
    shampoo_beta: DecayRate | None = None
    precondition_frequency: PositiveCount = 10
    max_precondition_dim: Count = 10_000
    precondition_vectors: bool = False
    batch_axes: Count = 0
    bias_correction: bool = True
    eps_hat: bool = False
    decay_last: bool = False

    def init(self, x: Array) -> SOAPState:
        """The averages start at zero, and the bases as the identity."""
        matrices = first_matrices(layout_of(self, x.shape), "basis")
        return SOAPState(exp_avg=zeros(x.shape), exp_avg_sq=zeros(x.shape), **matrices)

    def step(self, x: Array, g: Array, state: SOAPState) -> tuple[Array, SOAPState]:
        """One step, after weight decay. Step 1 runs only the last three lines.

        h = Q_Lᵀ · g · Q_R
        m ← beta1 · m + (1 − beta1) · h         c1 = 1 − beta1^(t − 1)
        v ← beta2 · v + (1 − beta2) · h²        c2 = 1 − beta2^(t − 1)
        n = (m / c1) / (√(v / c2) + eps)
        x ← x − lr · Q_L · n · Q_Rᵀ
        L ← beta · L + (1 − beta) · g·gᵀ        beta = shampoo_beta, or else beta2
        R ← beta · R + (1 − beta) · gᵀ·g
        on a turn, Q_L and Q_R move toward the eigenvectors of L and R, and m and v follow them
        """
        t, lr, (beta1, beta2) = state.step + 1, self.learning_rate, self.betas
        shape = layout_of(self, x.shape).shape
        g, m, v = g.reshape(shape), state.exp_avg.reshape(shape), state.exp_avg_sq.reshape(shape)
        q_left, q_right = state.left_basis, state.right_basis
        if t > 1:
            h = between(_transposed(q_left), g, q_right)
            m = beta1 * m + (1 - beta1) * h
            v = beta2 * v + (1 - beta2) * h * h
            c1 = 1 - beta1 ** (t - 1) if self.bias_correction else 1.0
            c2 = 1 - beta2 ** (t - 1) if self.bias_correction else 1.0
            eps = self.eps / np.sqrt(c2) if self.eps_hat else self.eps
            n = m / c1 / floored(np.sqrt(v / c2) + eps)
            move = lr * between(q_left, n, _transposed(q_right)).reshape(x.shape)
            if self.decay_last:
                x = decay(x - move, g, lr, self.weight_decay, decoupled=True)[0]
            else:
                x = decay(x, g, lr, self.weight_decay, decoupled=True)[0] - move
        beta = beta2 if self.shampoo_beta is None else self.shampoo_beta
        left, right = accumulated(state.left_statistics, state.right_statistics, g, beta, 1 - beta)
        if is_turn(t, self.precondition_frequency):
            q_left, m, v = self.refresh(left, q_left, m, v, t)
            q_right, m, v = self.refresh(right, q_right, m.mT, v.mT, t)
            m, v = m.mT, v.mT
        state = replace(state, step=t, exp_avg=m.reshape(x.shape), exp_avg_sq=v.reshape(x.shape))
        state = replace(state, left_statistics=left, right_statistics=right)
        return x, replace(state, left_basis=q_left, right_basis=q_right)

    def refresh(
        self, statistics: Array | None, basis: Array | None, m: Array, v: Array, t: int
    ) -> tuple[Array | None, Array, Array]:
        """One side's new basis, and m and v in it. Their rows belong to this side.

        Step 1 takes the eigenvectors. A later turn takes one step of orthogonal iteration: it
        sorts the columns q of the basis by falling qᵀ·S·q, multiplies them by the statistics S,
        and makes them orthonormal again. The rows of v are sorted along, and m is rotated.
        """
        if statistics is None or basis is None:
            return None, m, v
        if t == 1:
            return eigenpairs(statistics)[1], m, v
        image = statistics @ basis
        estimates = np.sum(basis * image, axis=-2, keepdims=True)
        order = np.argsort(-estimates, axis=-1, kind="stable")
        new = np.linalg.qr(np.take_along_axis(image, order, axis=-1))[0]
        return new, new.mT @ (basis @ m), np.take_along_axis(v, order.mT, axis=-2)

    DIALECTS: ClassVar[Dialects] = {
        "pytorch_optimizer": {"eps_hat": True, "decay_last": True, "shared_step": True},
    }


def _transposed(basis: Array | None) -> Array | None:
    return None if basis is None else basis.mT
