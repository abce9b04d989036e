"""Weight decay as two coefficients: x ← keep · x, and g ← g + l2 · x."""

from typing import Any

import mlx.core as mx

from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import Scalar, scalar


def decay_coefficients(rule: Any, lr: mx.array) -> dict[str, Scalar]:
    """`keep` is always there, so that a rule has one kernel with and without decoupled decay."""
    if not rule.weight_decay:
        return {"keep": 1.0}
    if getattr(rule, "decoupled_decay", True):
        return {"keep": 1 - lr * scalar(rule.weight_decay)}
    return {"keep": 1.0, "l2": rule.weight_decay}


def with_l2(k: Coefficients, x: mx.array, g: mx.array) -> mx.array:
    """The gradient after coupled decay."""
    return g + k.l2 * x if hasattr(k, "l2") else g
