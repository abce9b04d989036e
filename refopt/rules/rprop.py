"""Rprop keeps a step size for each coordinate, and reads only the signs of the gradient.

A size grows while its sign stays the same. When the sign flips, the last step has passed a
minimum, so the size shrinks and the coordinate rests for one step. Noise flips signs too, so the
rule needs gradients of the whole data set.

Riedmiller and Braun (1993), "A Direct Adaptive Method for Faster Backpropagation Learning: The
RPROP Algorithm"; Igel and Hüsken (2000), "Improving the Rprop Learning Algorithm" (iRprop−).
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np

from refopt.arrays import Array, Exact, FirstMoment, filled, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.state import State
from refopt.validation import NonNegative, Range

Shrinking = Annotated[float, Range(0, 1, open=True)]
Growing = Annotated[float, Range(1, open=True)]


@dataclass(frozen=True, eq=False, kw_only=True)
class RpropState(State):
    """`prev` is the previous g; `step_size` is s."""

    prev: FirstMoment
    step_size: Exact


@register
@dataclass(frozen=True)
class Rprop(Rule[RpropState]):
    """Resilient backpropagation.

    Args:
        learning_rate: The first step size. No later step reads it, so it takes no schedule.
        etas: The factors on a step size when the sign flips, and when it stays.
        step_sizes: The smallest and the largest step size.

    >>> rule, x, g = Rprop(0.1), np.array([1.0, 1.0]), np.array([3.0, 3.0])
    >>> x, state = rule.step(x, g, rule.init(x))
    >>> x, state = rule.step(x, np.array([5.0, -5.0]), state)
    >>> x, state.step_size
    (array([0.78, 0.9 ]), array([0.12, 0.05]))
    """

    learning_rate: NonNegative = 1e-2
    etas: tuple[Shrinking, Growing] = (0.5, 1.2)
    step_sizes: tuple[NonNegative, NonNegative] = (1e-6, 50.0)

    POINTWISE = True
    READS_RATE_ONCE = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_sizes[0] > self.step_sizes[1]:
            raise ValueError(f"Rprop: step_sizes is (smallest, largest), got {self.step_sizes}")
        if self.state_dtype == "int8":
            raise ValueError('Rprop: int8 would lose the signs of small gradients; use "bfloat16"')

    def init(self, x: Array) -> RpropState:
        """The previous gradient starts at zero, and every step size at the learning rate."""
        return RpropState(prev=zeros(x.shape), step_size=filled(x.shape, self.learning_rate))

    def step(self, x: Array, g: Array, state: RpropState) -> tuple[Array, RpropState]:
        """One step, element by element.

        s ← etas[1] · s                 if g and prev have the same sign
        s ← etas[0] · s, and g ← 0      if they have opposite signs
        s ← clip(s, step_sizes[0], step_sizes[1])
        x ← x − s · sign(g)
        prev ← g
        """
        (shrink, grow), s = self.etas, state.step_size
        agreement = np.sign(g) * np.sign(state.prev)
        s = np.where(agreement > 0, grow * s, np.where(agreement < 0, shrink * s, s))
        s = np.minimum(np.maximum(s, self.step_sizes[0]), self.step_sizes[1])
        g = np.where(agreement < 0, 0.0, g)
        x = x - s * np.sign(g)
        return x, RpropState(state.step + 1, prev=g, step_size=s)

    DIALECTS: ClassVar[Dialects] = {"torch": {}, "optax": {}}
