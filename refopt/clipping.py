"""Limits on the gradients, applied before any rule and before weight decay."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from refopt.arrays import Array
from refopt.configuration import Configuration, Dialects
from refopt.validation import NonNegative, Positive

LIMITS = ("max_grad_norm", "max_tensor_norm", "max_grad_value")
LARGEST_NORM = 2.0**64  # from here on, its square overflows float32


@dataclass(frozen=True, kw_only=True)
class Clipping(Configuration):
    """At most one limit, and whether to skip a step whose gradients would spoil the state.

    Args:
        max_grad_norm: The largest norm of all gradients together.
        max_tensor_norm: The largest norm of each gradient.
        max_grad_value: The largest magnitude of each element.
        skip_nonfinite: Skip a step whose gradients are not finite, or so large that their squares
            would not be. By default on whenever there is a limit.
        clip_eps: Added to a norm before dividing by it.

    >>> Clipping(max_grad_norm=1.0).apply({"w": np.array([3e200, 4e200])})
    {'w': array([0.6, 0.8])}
    """

    max_grad_norm: Positive | None = None
    max_tensor_norm: Positive | None = None
    max_grad_value: Positive | None = None
    skip_nonfinite: bool | None = None
    clip_eps: NonNegative = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.limits) > 1:
            raise ValueError("choose one of max_grad_norm, max_tensor_norm and max_grad_value")

    @property
    def limits(self) -> list[float]:
        """The limits that are set."""
        limits = (getattr(self, name) for name in LIMITS)
        return [limit for limit in limits if limit is not None]

    @property
    def skips(self) -> bool:
        """Whether a step with a non-finite gradient is skipped."""
        return bool(self.limits) if self.skip_nonfinite is None else self.skip_nonfinite

    @property
    def measures(self) -> bool:
        """Whether a step measures the norm of the gradients."""
        return self.skips or bool(self.limits)

    def refuses(self, norm: Array) -> bool:
        """Whether the step is skipped if the gradients have this norm before clipping."""
        is_usable = np.isfinite(norm) and min([float(norm), *self.limits]) < LARGEST_NORM
        return self.skips and not is_usable

    def apply(self, gradients: dict[str, Array]) -> dict[str, Array]:
        """The gradients within the limit: g ← g · min(1, limit / (norm + clip_eps))."""
        if limit := self.max_grad_value:
            return {path: np.minimum(np.maximum(g, -limit), limit) for path, g in gradients.items()}
        if limit := self.max_tensor_norm:
            return {path: g * self.factor(limit, global_norm([g])) for path, g in gradients.items()}
        if limit := self.max_grad_norm:
            factor = self.factor(limit, global_norm(gradients.values()))
            return {path: g * factor for path, g in gradients.items()}
        return gradients

    def factor(self, limit: float, norm: Array) -> Array:
        """min(1, limit / (norm + clip_eps))"""
        return limit / np.maximum(norm + self.clip_eps, limit)

    DIALECTS: ClassVar[Dialects] = {
        "torch": {"clip_eps": 1e-6},
        "optax": {},
        "mlx": {"clip_eps": 1e-6},
        "keras": {},
        "burn": {},
    }


def global_norm(gradients: Iterable[Array]) -> Array:
    """The Euclidean norm of all elements together. Scaling first keeps the squares in range."""
    elements = np.concatenate([np.zeros(1), *(np.ravel(g) for g in gradients)])
    largest = float(np.max(np.abs(elements)))
    if not 0 < largest < math.inf:
        return np.asarray(largest)
    return np.asanyarray(largest * np.sqrt(np.sum((elements / largest) ** 2)))
