"""Adafactor keeps the second moment of a matrix as one number per row and one per column.

Their outer product stands in for the full average, so the state is tiny. Steps are clipped by
their root mean square and are relative to the size of the parameter.

Shazeer and Stern (2018), "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost".
"""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, ClassVar, Literal

import numpy as np

from refopt.arrays import Array, FirstMoment, SecondMoment, Shape, floored, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.state import State
from refopt.validation import DecayRate, NonNegative, Positive, PositiveCount, Range


@dataclass(frozen=True, eq=False, kw_only=True)
class AdafactorState(State):
    """`row_var` and `col_var` are r and c; unfactored, `variance` is v. `exp_avg` is m."""

    row_var: SecondMoment | None = None
    col_var: SecondMoment | None = None
    variance: SecondMoment | None = None
    exp_avg: FirstMoment | None = None


@register
@dataclass(frozen=True)
class Adafactor(Rule[AdafactorState]):
    """Adaptive steps with factored second moments.

    Args:
        eps: eps1 is added to g², and eps2 is the least size that a parameter counts as.
        clip_threshold: The largest root mean square of u.
        decay_rate: How fast beta2 approaches 1.
        beta_1: If given, step along a moving average m of the updates.
        weight_decay: The strength of decoupled weight decay.
        scale_parameter: Make the step relative to rms(x).
        relative_step: Cap the rate at 1 / √t.
        warmup_init: With `relative_step`, use 1e-6 · t in place of lr.
        fixed_relative_step: With `relative_step`, use this number in place of lr.
        eps_as_floor: Add nothing to g², but floor mean(r) at eps1 and v at eps1².
        decay_scale: What multiplies `weight_decay`: lr, alpha or nothing.
        rms_after_decay: Measure rms(x) after weight decay.
        min_dim_to_factor: Factor the two largest axes, if both are this long, not the last two.

    >>> rule, x = Adafactor(0.01), np.full((2, 2), 3.0)
    >>> rule.step(x, np.array([[1.0, 2.0], [-2.0, -4.0]]), rule.init(x))[0]  # u = ±1
    array([[2.97, 2.97],
           [3.03, 3.03]])
    """

    learning_rate: NonNegative = 1e-2
    eps: tuple[NonNegative, NonNegative] = (1e-30, 1e-3)
    clip_threshold: Positive = 1.0
    decay_rate: Annotated[float, Range(-math.inf, 0, open=True)] = -0.8
    beta_1: DecayRate | None = None
    weight_decay: NonNegative = 0.0
    scale_parameter: bool = True
    relative_step: bool = True
    warmup_init: bool = False
    _: KW_ONLY
    fixed_relative_step: Positive | None = None
    eps_as_floor: bool = False
    decay_scale: Literal["lr", "alpha", "one"] = "lr"
    rms_after_decay: bool = False
    min_dim_to_factor: PositiveCount | None = None

    def factored_axes(self, shape: Shape) -> tuple[int, int] | None:
        """The axes that number the rows and the columns, counted from the end, if any."""
        if len(shape) < 2:
            return None
        if self.min_dim_to_factor is None:
            return -2, -1
        rows, columns = sorted(range(-len(shape), 0), key=lambda axis: shape[axis])[-2:]
        return (rows, columns) if shape[rows] >= self.min_dim_to_factor else None

    def init(self, x: Array) -> AdafactorState:
        """All averages start at zero."""
        m = None if self.beta_1 is None else zeros(x.shape)
        if (axes := self.factored_axes(x.shape)) is None:
            return AdafactorState(variance=zeros(x.shape), exp_avg=m)
        c, r = (zeros([1 if i == a % x.ndim else n for i, n in enumerate(x.shape)]) for a in axes)
        return AdafactorState(row_var=r, col_var=c, exp_avg=m)

    def step(self, x: Array, g: Array, state: AdafactorState) -> tuple[Array, AdafactorState]:
        """One step. rms is the root mean square over the whole tensor.

        beta2 = 1 − t^decay_rate
        r ← beta2 · r + (1 − beta2) · mean of (g² + eps1) in each row
        c ← beta2 · c + (1 − beta2) · mean of (g² + eps1) in each column
        v = r / mean(r) · c                     a vector averages v itself
        u = g / √v
        u ← u / max(1, rms(u) / clip_threshold)
        alpha = max(eps2, rms(x)) · min(lr, 1 / √t)
        x ← (1 − lr · weight_decay) · x − alpha · u
        """
        t, lr, eps2, m = state.step + 1, self.learning_rate, self.eps[1], state.exp_avg
        beta2 = 1 - t**self.decay_rate
        v, state = self.second_moment(g, beta2, state)
        u = g / floored(np.sqrt(v))
        u = u / np.maximum(1, rms(u) / self.clip_threshold)
        alpha: float | Array = self.rate(t)
        if self.scale_parameter:
            size = rms(x * (1 - lr * self.weight_decay) if self.rms_after_decay else x)
            alpha = np.maximum(eps2, size) * alpha
        d = alpha * u
        if m is not None and self.beta_1 is not None:
            d = m = self.beta_1 * m + (1 - self.beta_1) * d
        scale = {"lr": lr, "alpha": alpha, "one": 1.0}[self.decay_scale]
        x = (1 - scale * self.weight_decay) * x - d
        return x, replace(state, step=t, exp_avg=m)

    def second_moment(
        self, g: Array, beta2: float, state: AdafactorState
    ) -> tuple[Array, AdafactorState]:
        """The estimate v of g², and the state with its averages advanced."""
        added, floor = (0.0, self.eps[0]) if self.eps_as_floor else (self.eps[0], 0.0)
        square = g * g + added
        r, c, v = state.row_var, state.col_var, state.variance
        if v is not None:
            v = beta2 * v + (1 - beta2) * square
            return np.maximum(v, floor * floor), replace(state, variance=v)
        axes = self.factored_axes(g.shape)
        assert axes and r is not None and c is not None
        r = beta2 * r + (1 - beta2) * np.mean(square, axis=axes[1], keepdims=True)
        c = beta2 * c + (1 - beta2) * np.mean(square, axis=axes[0], keepdims=True)
        v = r / floored(np.maximum(np.mean(r, axis=axes[0], keepdims=True), floor)) * c
        return np.maximum(v, floor * floor), replace(state, row_var=r, col_var=c)

    def rate(self, t: int) -> float:
        """The length of step t as a share of the parameter's size."""
        if not self.relative_step:
            return self.learning_rate
        cap = 1e-6 * t if self.warmup_init else self.fixed_relative_step or self.learning_rate
        return min(cap, 1 / math.sqrt(t))

    DIALECTS: ClassVar[Dialects] = {
        "torch": {"eps": (2.0**-23, 1e-3), "eps_as_floor": True},
        "optax": {
            "relative_step": False,
            "decay_scale": "one",
            "min_dim_to_factor": 128,
            "shared_step": True,
        },
        "mlx": {"fixed_relative_step": 1e-2, "decay_scale": "alpha", "shared_step": True},
        "keras": {"learning_rate": 1e-3, "rms_after_decay": True, "shared_step": True},
    }


def rms(a: Array) -> Array:
    """The root mean square of all elements."""
    return np.sqrt(np.mean(a * a))
