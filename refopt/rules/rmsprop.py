"""RMSprop divides each coordinate's gradient by its recent size.

The size is the root of a moving average of squares, so steep and flat coordinates move at
similar speeds. The centered variant divides by the recent standard deviation instead.

Tieleman and Hinton (2012), "Neural Networks for Machine Learning", lecture 6.5;
Graves (2013), "Generating Sequences With Recurrent Neural Networks".
"""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from refopt.arrays import Array, FirstMoment, SecondMoment, filled, floored, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.rules.weight_decay import decay
from refopt.state import State
from refopt.validation import DecayRate, NonNegative


@dataclass(frozen=True, eq=False, kw_only=True)
class RMSpropState(State):
    """`square_avg` is s; `grad_avg` is a, if centered; `velocity` is b, with momentum."""

    square_avg: SecondMoment
    grad_avg: FirstMoment | None = None
    velocity: FirstMoment | None = None


@register
@dataclass(frozen=True)
class RMSprop(Rule[RMSpropState]):
    """Gradient descent scaled by a moving root mean square.

    Args:
        alpha: How much of the averages survives a step.
        eps: Keeps the divisor away from zero.
        momentum: How much of the velocity survives a step. At 0, the velocity rests.
        centered: Subtract the squared mean from the mean square.
        weight_decay: The strength of weight decay.
        decoupled_decay: Shrink the parameter instead of adding to the gradient.
        eps_inside_root: Divide by √(w + eps).
        lr_in_buffer: Keep the rate inside the velocity. This shows when the rate changes.
        eps_as_floor: Take the larger of eps and the root, or of eps and w, instead of their sum.
        bias_correction: Divide s and a by 1 − alpha^t where w is made from them, as Adam would.
        initial_accumulator_value: Where s starts.

    >>> rule, x = RMSprop(0.1, alpha=0.75, eps=0), np.array([1.0])
    >>> rule.step(x, np.array([4.0]), rule.init(x))[0]  # s = 4, d = 4 / 2
    array([0.8])
    """

    learning_rate: NonNegative = 1e-2
    alpha: DecayRate = 0.99
    eps: NonNegative = 1e-8
    _: KW_ONLY
    momentum: NonNegative = 0.0
    centered: bool = False
    weight_decay: NonNegative = 0.0
    decoupled_decay: bool = False
    eps_inside_root: bool = False
    lr_in_buffer: bool = False
    eps_as_floor: bool = False
    bias_correction: bool = False
    initial_accumulator_value: NonNegative = 0.0

    POINTWISE = True
    OPTIONAL_ARRAYS = ("velocity",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.centered and self.narrow_state:
            raise ValueError("RMSprop: centered subtracts two moments, so it needs float32 state")

    def init(self, x: Array) -> RMSpropState:
        """s starts at `initial_accumulator_value`, and the others at zero."""
        return RMSpropState(
            square_avg=filled(x.shape, self.initial_accumulator_value),
            grad_avg=zeros(x.shape) if self.centered else None,
            velocity=zeros(x.shape) if self.momentum else None,
        )

    def step(self, x: Array, g: Array, state: RMSpropState) -> tuple[Array, RMSpropState]:
        """One step, after weight decay.

        s ← alpha · s + (1 − alpha) · g²
        a ← alpha · a + (1 − alpha) · g       if centered
        w = s                                 centered: w = max(s − a², 0)
        d = g / (√w + eps)
        b ← momentum · b + d, then d = b      with momentum
        x ← x − lr · d
        """
        t, lr, alpha, eps = state.step + 1, self.learning_rate, self.alpha, self.eps
        s, a, b = state.square_avg, state.grad_avg, state.velocity
        x, g = decay(x, g, lr, self.weight_decay, self.decoupled_decay)
        s = alpha * s + (1 - alpha) * g * g
        w = s
        if a is not None:
            a = alpha * a + (1 - alpha) * g
            w = np.maximum(s - a * a, 0)
        if self.bias_correction:
            c = 1 - alpha**t
            w = s / c if a is None else np.maximum(s / c - (a / c) ** 2, 0)
        guard = np.maximum if self.eps_as_floor else np.add
        d = g / floored(np.sqrt(guard(w, eps)) if self.eps_inside_root else guard(np.sqrt(w), eps))
        if self.lr_in_buffer:
            d, lr = lr * d, 1.0
        if b is not None and self.momentum:
            d = b = self.momentum * b + d
        x = x - lr * d
        return x, RMSpropState(t, square_avg=s, grad_avg=a, velocity=b)

    DIALECTS: ClassVar[Dialects] = {
        "torch": {},
        "optax": {"alpha": 0.9, "eps_inside_root": True, "lr_in_buffer": True},
        "mlx": {},
        "keras": {
            "learning_rate": 1e-3,
            "alpha": 0.9,
            "eps": 1e-7,
            "eps_inside_root": True,
            "lr_in_buffer": True,
            "decoupled_decay": True,
        },
        "burn": {"momentum": 0.9, "eps": 1e-5},
        "luma": {},
    }
