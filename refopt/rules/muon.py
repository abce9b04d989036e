"""Muon steps along the orthogonal matrix nearest to the momentum.

That gives rare directions of a weight matrix as long a step as dominant ones. A few
Newton–Schulz iterations, which need only matrix products, approximate that matrix. The default five
bring each singular value that is at least 0.002 of the Frobenius norm to between 0.68 and 1.21.
Smaller ones grow too, but can end far below 1.

Jordan et al. (2024), "Muon: An optimizer for hidden layers in neural networks".
"""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np

from refopt.arrays import Array, FirstMoment, dtype_named, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.rules.polar_express import POLAR_EXPRESS_MARGIN, polar_express
from refopt.rules.weight_decay import decay
from refopt.state import State
from refopt.validation import Count, DecayRate, NonNegative, Positive, Range

Finite = Annotated[float, Range(-math.inf, open=True)]


@dataclass(frozen=True, eq=False, kw_only=True)
class MuonState(State):
    """`velocity` is m."""

    velocity: FirstMoment


@register
@dataclass(frozen=True)
class Muon(Rule[MuonState]):
    """Momentum, orthogonalized.

    A tensor of more than two axes is a matrix with one row per index of its first axis, unless it
    has `batch_axes`. A vector or scalar steps along d itself; in practice, give those to AdamW.

    Args:
        momentum: How much of m survives a step.
        weight_decay: The strength of weight decay.
        nesterov: Look one step ahead. Otherwise d = m.
        ns_steps: The number of Newton–Schulz iterations.
        ns_coefficients: a, b and c of the polynomial that each iteration applies.
        polar_express: Give each iteration the polynomial that Amsel et al. (2025) found for it.
        ns_dtype: "bfloat16" rounds the matrices of the iterations to that.
        batch_axes: How many leading axes count matrices that are orthogonalized one by one, as in
            a stack of experts. The last two axes never do. With None, the backend tells from the
            module that holds the parameter, and the reference takes 0.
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
    polar_express: bool = False
    ns_dtype: Literal["bfloat16"] | None = None
    batch_axes: Count | None = None
    eps: Positive = 1e-7
    scale: Literal["rows", "columns", "adamw", "none"] = "rows"
    decoupled_decay: bool = True
    average_gradients: bool = True
    bias_correction: bool = False
    eps_as_floor: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.polar_express and self.ns_coefficients != Muon.ns_coefficients:
            raise ValueError(
                f"{type(self).__name__}: polar_express has coefficients of its own, "
                "so ns_coefficients would do nothing"
            )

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
        t, lr, w = state.step + 1, self.learning_rate, self.gradient_weight
        x, g = decay(x, g, lr, self.weight_decay, self.decoupled_decay)
        m, d = self.direction(state.velocity, w, g, t)
        if x.ndim < 2:
            return x - lr * d, MuonState(t, velocity=m)
        o = np.stack([self.orthogonalize(matrix) for matrix in self.matrices(d)])
        k = self.scale_factor(*o.shape[1:])
        x = x - lr * k * o.reshape(x.shape)
        return x, MuonState(t, velocity=m)

    @property
    def gradient_weight(self) -> float:
        """The factor w."""
        return 1 - self.momentum if self.average_gradients else 1.0

    def direction(self, m: Array, w: float, g: Array, t: int) -> tuple[Array, Array]:
        """The new m, and d."""
        mu = self.momentum
        m = mu * m + w * g
        c_now, c_next = (1 - mu**t, 1 - mu ** (t + 1)) if self.bias_correction else (1.0, 1.0)
        return m, mu * m / c_next + w * g / c_now if self.nesterov else m / c_now

    def matrices(self, tensor: Array) -> Array:
        """The tensor with the three axes (matrix, row, column)."""
        axes = min(self.batch_axes or 0, tensor.ndim - 2)
        return tensor.reshape(math.prod(tensor.shape[:axes]), tensor.shape[axes], -1)

    def scale_factor(self, rows: int, columns: int) -> float:
        """The factor k."""
        squares = {"rows": max(1, rows / columns), "columns": max(1, columns / rows), "none": 1}
        is_like_adamw = self.scale == "adamw"
        return math.sqrt(0.04 * max(rows, columns) if is_like_adamw else squares[self.scale])

    def orthogonalize(self, d: Array) -> Array:
        """Divide by the Frobenius norm, then repeat o ← a·o + (b·A + c·A²)·o with A = o·oᵀ."""
        if d.shape[0] > d.shape[1]:
            return self.orthogonalize(d.T).T
        size = np.sqrt(np.sum(d * d))
        if self.polar_express:
            size = POLAR_EXPRESS_MARGIN * size
        rounded = _to_bfloat16 if self.ns_dtype else np.asanyarray
        o = rounded(d / (np.maximum(size, self.eps) if self.eps_as_floor else size + self.eps))
        for i in range(self.ns_steps):
            a, b, c = polar_express(i) if self.polar_express else self.ns_coefficients
            gram = rounded(o @ o.T)
            o = rounded(a * o + rounded(b * gram + c * gram @ gram) @ o)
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
        "mlx": {
            "weight_decay": 1e-2,
            "decoupled_decay": False,
            "eps_as_floor": False,
            "batch_axes": 0,
        },
        "keras": {
            "weight_decay": 4e-3,
            "scale": "adamw",
            "average_gradients": False,
            "eps_as_floor": False,
        },
        "burn": {"weight_decay": 0.0, "average_gradients": False},
    }


def _to_bfloat16(matrix: Array) -> Array:
    return matrix.astype(dtype_named("bfloat16")).astype(np.float64)
