"""NorMuon is Muon with steps of about equal length for all rows of a matrix.

A row holds the weights of one neuron. In a tall matrix, some rows of Muon's step stay much longer
than others. NorMuon divides each row by its running root mean square, and then gives the whole
step its old norm back.

Li et al. (2025), "NorMuon: Making Muon more efficient and scalable".
"""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from refopt.arrays import Array, SecondMoment, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.rules.muon import Muon, MuonState
from refopt.rules.weight_decay import decay
from refopt.validation import DecayRate, NonNegative, Positive


@dataclass(frozen=True, eq=False, kw_only=True)
class NorMuonState(MuonState):
    """`velocity` is m, and `row_var` is v, which a vector does not have."""

    row_var: SecondMoment | None = None


@register
@dataclass(frozen=True)
class NorMuon(Muon, Rule[NorMuonState]):
    """Muon, with a second moment for each row. The defaults are those of the authors' package.

    v has the parameter's shape with a last axis of length 1, whatever `batch_axes` is. Where a row
    spans several axes, as in a convolution, its v is the mean of its entries there.

    Args:
        beta2: How much of v survives a step.
        row_eps: Added to each divisor that NorMuon has beyond Muon's.
        keep_norm: Without it, n = √min(rows, columns), the norm of an orthogonal matrix. With
            scale="adamw", each step then has a root mean square of 0.2 · lr, as in the paper.

    >>> rule, x = NorMuon(1.0, scale="none", keep_norm=False), np.zeros((2, 1))
    >>> rule.step(x, np.array([[1.0], [9.0]]), rule.init(x))[0].round(4)
    array([[-0.7071],
           [-0.7071]])
    """

    learning_rate: NonNegative = 0.02
    weight_decay: NonNegative = 0.0
    _: KW_ONLY
    eps_as_floor: bool = False
    beta2: DecayRate = 0.95
    row_eps: Positive = 1e-10
    keep_norm: bool = True

    def init(self, x: Array) -> NorMuonState:
        """Both averages start at zero."""
        row_var = zeros((*x.shape[:-1], 1)) if x.ndim > 1 else None
        return NorMuonState(velocity=zeros(x.shape), row_var=row_var)

    def step(self, x: Array, g: Array, state: NorMuonState) -> tuple[Array, NorMuonState]:  # type: ignore[override]
        """One step, after weight decay. m, o and k are Muon's, and ‖·‖ is the Frobenius norm.

        v ← beta2 · v + (1 − beta2) · mean of o² in each row
        u = o / (√v + row_eps)
        u ← u · n / (‖u‖ + row_eps)             n = ‖o‖
        x ← x − lr · k · u
        """
        t, lr, beta2 = state.step + 1, self.learning_rate, self.beta2
        x, g = decay(x, g, lr, self.weight_decay, self.decoupled_decay)
        m, d = self.direction(state.velocity, self.gradient_weight, g, t)
        if state.row_var is None:
            return x - lr * d, NorMuonState(t, velocity=m)
        o = np.stack([self.orthogonalize(matrix) for matrix in self.matrices(d)])
        v = beta2 * state.row_var + (1 - beta2) * _row_means((o * o).reshape(x.shape))
        u = o / (np.sqrt(_row_means(self.matrices(v))) + self.row_eps)
        n = _norms(o) if self.keep_norm else math.sqrt(min(o.shape[1:]))
        u = u * n / (_norms(u) + self.row_eps)
        k = self.scale_factor(*o.shape[1:])
        x = x - lr * k * u.reshape(x.shape)
        return x, NorMuonState(t, velocity=m, row_var=v)

    DIALECTS: ClassVar[Dialects] = {"pytorch_optimizer": {"eps_as_floor": True, "batch_axes": 0}}


def _row_means(a: Array) -> Array:
    return np.sum(a, -1, keepdims=True) / a.shape[-1]


def _norms(matrices: Array) -> Array:
    return np.sqrt(np.sum(matrices * matrices, (1, 2), keepdims=True))
