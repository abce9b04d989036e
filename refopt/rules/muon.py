"""Muon steps along the orthogonal matrix nearest to the momentum.

That gives rare directions of a weight matrix as long a step as dominant ones. A few
Newton–Schulz iterations, which need only matrix products, take all singular values close to 1.

Jordan et al. (2024), "Muon: An optimizer for hidden layers in neural networks".
"""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np

from refopt.arrays import Array, FirstMoment, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.rules.weight_decay import decay
from refopt.state import State
from refopt.validation import DecayRate, NonNegative, Positive, Range

Finite = Annotated[float, Range(-math.inf, open=True)]


@dataclass(frozen=True, eq=False, kw_only=True)
class MuonState(State):
    """`velocity` is m."""

    velocity: FirstMoment


@register
@dataclass(frozen=True)
class Muon(Rule[MuonState]):
    """Momentum, orthogonalized.

    A tensor of more than two axes is a matrix with one row per index of its first axis. A vector
    or scalar steps along d itself; in practice, give those to AdamW with a `Group`.

    Args:
        momentum: How much of m survives a step.
        weight_decay: The strength of weight decay.
        nesterov: Look one step ahead. Otherwise d = m.
        ns_steps: The number of Newton–Schulz iterations.
        ns_coefficients: a, b and c of the polynomial that each iteration applies.
        eps: Keeps the norm that d is divided by away from zero.
        scale: k is √max(1, rows / columns) for "rows", the reverse for "columns", 1 for "none",
            and 0.2 · √max(rows, columns) for "adamw", which gives steps of AdamW's size.
        decoupled_decay: Shrink the parameter instead of adding to the gradient.
        average_gradients: Without it, w = 1.
        bias_correction: Correct m and g in d as Adam would.
        eps_as_floor: Divide by max(‖d‖, eps) and not by ‖d‖ + eps.

    >>> rule, x = Muon(1.0, weight_decay=0, ns_steps=1), np.zeros((1, 1))
    >>> rule.step(x, np.array([[7.0]]), rule.init(x))[0]  # 3.4445 − 4.775 + 2.0315
    array([[-0.701]])
    """

    momentum: DecayRate = 0.95
    weight_decay: NonNegative = 0.1
    nesterov: bool = True
    ns_steps: Annotated[int, Range(0, 100)] = 5
    _: KW_ONLY
    ns_coefficients: tuple[Finite, Finite, Finite] = (3.4445, -4.775, 2.0315)
    eps: Positive = 1e-7
    scale: Literal["rows", "columns", "adamw", "none"] = "rows"
    decoupled_decay: bool = True
    average_gradients: bool = True
    bias_correction: bool = False
    eps_as_floor: bool = True

    def init(self, x: Array) -> MuonState:
        """The momentum starts at zero."""
        return MuonState(velocity=zeros(x.shape))

    def step(self, x: Array, g: Array, state: MuonState) -> tuple[Array, MuonState]:
        """One step, after weight decay.

        m ← mu · m + w · g                      mu = momentum, w = 1 − mu
        d = mu · m + w · g
        o = orthogonalize(d)
        x ← x − lr · k · o                      k = √max(1, rows / columns)
        """
        t, lr, mu = state.step + 1, self.learning_rate, self.momentum
        w = 1 - mu if self.average_gradients else 1.0
        x, g = decay(x, g, lr, self.weight_decay, self.decoupled_decay)
        m = mu * state.velocity + w * g
        c_now, c_next = (1 - mu**t, 1 - mu ** (t + 1)) if self.bias_correction else (1.0, 1.0)
        d = mu * m / c_next + w * g / c_now if self.nesterov else m / c_now
        if x.ndim < 2:
            return x - lr * d, MuonState(t, velocity=m)
        o = self.orthogonalize(d.reshape(len(d), -1))
        rows, columns = o.shape
        squares = {"rows": max(1, rows / columns), "columns": max(1, columns / rows), "none": 1}
        k = math.sqrt(0.04 * max(rows, columns) if self.scale == "adamw" else squares[self.scale])
        x = x - lr * k * o.reshape(x.shape)
        return x, MuonState(t, velocity=m)

    def orthogonalize(self, d: Array) -> Array:
        """Divide by the Frobenius norm, then repeat o ← a·o + (b·A + c·A²)·o with A = o·oᵀ."""
        if d.shape[0] > d.shape[1]:
            return self.orthogonalize(d.T).T
        a, b, c = self.ns_coefficients
        size = np.sqrt(np.sum(d * d))
        o = d / (np.maximum(size, self.eps) if self.eps_as_floor else size + self.eps)
        for _ in range(self.ns_steps):
            gram = o @ o.T
            o = a * o + (b * gram + c * gram @ gram) @ o
        return o

    DIALECTS: ClassVar[Dialects] = {
        "torch": {},
        "optax": {
            "weight_decay": 0.0,
            "eps": 1e-8,
            "eps_as_floor": False,
            "scale": "columns",
            "bias_correction": True,
            "shared_step": True,
        },
        "mlx": {"weight_decay": 1e-2, "decoupled_decay": False, "eps_as_floor": False},
        "keras": {
            "weight_decay": 4e-3,
            "scale": "adamw",
            "average_gradients": False,
            "eps_as_floor": False,
        },
        "burn": {"weight_decay": 0.0, "average_gradients": False},
    }
