"""Dynamic loss scaling: its settings, and its two numbers among the state's own entries."""

from dataclasses import dataclass
from typing import Annotated, Any

import mlx.core as mx

from mlx_backend.kernels.workarounds import has_value
from mlx_backend.state.store import StateStore
from refopt import RecordError
from refopt.validation import PositiveCount, Range, conform, conform_fields

LOSS_SCALING = "loss_scaling"
SMALLEST, LARGEST = 2.0**-16, 2.0**48  # a scale of 0 or infinity would never come back
CHECKED_CALLS = 10
Scale = Annotated[float, Range(SMALLEST, LARGEST, closed=True)]


@dataclass(frozen=True)
class LossScaling:
    """Keeps the gradients of a float16 model away from zero and from infinity.

    The gradients are computed for the loss times a scale, and the step divides them by it. A
    step whose gradients have overflowed is skipped, and halves the scale.

    Args:
        initial_scale: The scale of the first step. With a power of two, scaling rounds nothing.
        growth_interval: After this many steps in a row without a skip, the scale doubles.
    """

    initial_scale: Scale = 2.0**15
    growth_interval: PositiveCount = 2000

    def __post_init__(self) -> None:
        conform_fields(self)


class LossScale:
    """The scale of the optimizer whose state is in a store.

    Attributes:
        is_in_use: Whether any loss has been scaled.
    """

    def __init__(self, store: StateStore, settings: LossScaling) -> None:
        self._store, self.settings, self.is_in_use = store, settings, False
        self._calls = 0
        self.entry()

    def entry(self) -> dict[str, mx.array]:
        """The `scale`, and the `good_steps` that were taken with it. It starts them if need be."""
        entry: Any = self._store.state.get("own", {}).get(LOSS_SCALING)
        if not entry:
            return self.set(self.settings.initial_scale)
        arrays = entry.items() if isinstance(entry, dict) else ()
        if {k for k, a in arrays if getattr(a, "shape", None) == ()} != {"scale", "good_steps"}:
            raise RecordError(f"state[{LOSS_SCALING!r}] must hold the arrays scale and good_steps")
        return entry

    def set(self, scale: float | mx.array) -> dict[str, mx.array]:
        """Start again from this scale."""
        entry = {"scale": mx.array(conform("loss_scale", scale, Scale)), "good_steps": mx.array(0)}
        self._store.keep_own(self._store.state.get("own", {}) | {LOSS_SCALING: entry})
        return entry

    def scaled(self, loss: mx.array) -> mx.array:
        """The same value in at least float32, with its gradient times the scale."""
        scale, self.is_in_use = self.entry()["scale"], True
        # Asking for the loss's value waits for the device, so only the first calls do.
        if self._calls < CHECKED_CALLS and has_value(scale) and not has_value(loss):
            raise RuntimeError(
                "this compiled function would keep the present loss scale for ever: "
                "add optimizer.state to its inputs"
            )
        self._calls += 1
        loss = loss.astype(mx.result_type(loss, scale))
        value = mx.stop_gradient(loss)
        return mx.where(mx.isinf(value), scale * loss, value + scale * (loss - value))

    def divisor(self) -> mx.array:
        """What a step divides its gradients by."""
        if not self.is_in_use:
            raise RuntimeError(
                "this optimizer has loss_scaling, but no loss has been scaled: "
                "return optimizer.scale_loss(loss) from your loss function"
            )
        return self.entry()["scale"]

    def after(self, taken: mx.array) -> dict[str, mx.array]:
        """The entry after a step that was taken, or else skipped."""
        scale, good_steps = self.entry()["scale"], self.entry()["good_steps"] + 1
        grows = good_steps >= self.settings.growth_interval
        scale = mx.where(taken, mx.where(grows, scale * 2, scale), scale / 2)
        return {
            "scale": mx.clip(scale, SMALLEST, LARGEST),
            "good_steps": mx.where(taken & ~grows, good_steps, 0),
        }
