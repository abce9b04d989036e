"""LARS is SGD with momentum in which each tensor's gradient is scaled to the norm of the tensor.

The ratio of weights to gradients differs a thousandfold between the layers of a network, and with
one rate for all, the most sensitive layer sets the limit. LARS gives each tensor its own rate.

You, Gitman and Ginsburg (2017), "Large Batch Training of Convolutional Networks".
"""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from refopt.arrays import Array, FirstMoment, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.rules.trust_ratio import tensor_norm, trust_ratio
from refopt.state import State
from refopt.validation import NonNegative, Positive


@dataclass(frozen=True, eq=False, kw_only=True)
class LARSState(State):
    """`velocity` is b."""

    velocity: FirstMoment


@register
@dataclass(frozen=True)
class LARS(Rule[LARSState]):
    """Layer-wise adaptive rate scaling.

    Args:
        momentum: How much of the velocity survives a step.
        weight_decay: The strength of weight decay, which is added to the gradient.
        trust_coefficient: The share of its norm that a gradient moves a tensor by, at lr = 1.
        eps: Added to the divisor of the trust ratio.
        nesterov: Look one step ahead.
        norm_after_decay: Divide by ‖d‖ instead of the sum of the norms of its two terms.
        lr_in_buffer: Keep the rate inside the velocity. This shows when the rate changes.

    >>> import numpy as np
    >>> rule, x = LARS(1.0, trust_coefficient=0.1), np.array([3.0, 4.0])
    >>> rule.step(x, np.array([0.0, 700.0]), rule.init(x))[0]  # a tenth of ‖x‖ = 5
    array([3. , 3.5])
    """

    learning_rate: NonNegative = 1.0
    momentum: NonNegative = 0.9
    weight_decay: NonNegative = 0.0
    trust_coefficient: Positive = 1e-3
    _: KW_ONLY
    eps: NonNegative = 0.0
    nesterov: bool = False
    norm_after_decay: bool = False
    lr_in_buffer: bool = True

    def init(self, x: Array) -> LARSState:
        """The velocity starts at zero."""
        return LARSState(velocity=zeros(x.shape))

    def step(self, x: Array, g: Array, state: LARSState) -> tuple[Array, LARSState]:
        """One step. A norm is over the whole tensor.

        d = g + weight_decay · x
        length = ‖g‖ + weight_decay · ‖x‖
        trust = trust_coefficient · ‖x‖ / (length + eps)    1 if ‖x‖ or length is 0
        b ← momentum · b + lr · trust · d
        x ← x − b                               Nesterov: x ← x − (momentum · b + lr · trust · d)
        """
        lr, size = self.learning_rate, tensor_norm(x)
        inside, outside = (lr, 1.0) if self.lr_in_buffer else (1.0, lr)
        d = g + self.weight_decay * x
        if self.norm_after_decay:
            length = tensor_norm(d)
        else:
            length = tensor_norm(g) + self.weight_decay * size
        trust = trust_ratio(self.trust_coefficient * size, length, self.eps)
        push = inside * trust * d
        b = self.momentum * state.velocity + push
        x = x - outside * (self.momentum * b + push if self.nesterov else b)
        return x, LARSState(state.step + 1, velocity=b)

    DIALECTS: ClassVar[Dialects] = {"optax": {"norm_after_decay": True}}
