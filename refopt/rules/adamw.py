"""AdamW is Adam with decoupled weight decay.

Adam would divide an L2 term by √v along with the gradient, so weights with large gradients would
hardly decay. AdamW shrinks the weights directly, all by the same factor.

Loshchilov and Hutter (2019), "Decoupled Weight Decay Regularization".
"""

from dataclasses import dataclass, field
from typing import ClassVar

from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rules.adam import Adam
from refopt.validation import NonNegative


@register
@dataclass(frozen=True)
class AdamW(Adam):
    """Adam's step after x ← (1 − lr · weight_decay) · x. The arguments and state are Adam's.

    >>> import numpy as np
    >>> rule, x = AdamW(0.1, weight_decay=0.5), np.array([1.0])
    >>> rule.step(x, np.array([3.0]), rule.init(x))[0]  # 0.95 − 0.1
    array([0.85])
    """

    weight_decay: NonNegative = 1e-2
    decoupled_decay: bool = field(default=True, kw_only=True)

    DIALECTS: ClassVar[Dialects] = {
        **Adam.DIALECTS,
        "optax": Adam.DIALECTS["optax"] | {"weight_decay": 1e-4},
        "keras": Adam.DIALECTS["keras"] | {"weight_decay": 4e-3},
        "burn": Adam.DIALECTS["burn"] | {"weight_decay": 1e-4},
    }
