"""Tells a run that has diverged from one that has met a few bad batches.

A ruined language model seldom gives NaN. Its last norm keeps its loss finite, at a few times what
it was. So the loss is compared with that of the model before training.
"""

import math
from dataclasses import dataclass

from mlx_backend.lora.settings import Settings

FIRST_BATCHES = 8  # on which the loss is measured before training and after it
MARGIN = 2.0  # above that loss, which makes the perplexity seven times as high
BAD_STEPS = 20


@dataclass
class Health:
    """An iteration is bad if its loss is above the ceiling or no number, or its step is skipped.

    Attributes:
        first_loss: The loss before training, once that has been measured.
        trouble: It rises by 1 with each bad iteration, and falls by 1 with each good one.
    """

    first_loss: float | None = None
    trouble: int = 0

    def ceiling(self, settings: Settings) -> float:
        """The highest loss of a good iteration."""
        if settings.max_loss is not None:
            return settings.max_loss
        first = self.first_loss
        return first + MARGIN if first is not None and math.isfinite(first) else math.inf

    def note(self, settings: Settings, loss: float, was_skipped: bool) -> None:
        """Count one iteration."""
        if was_skipped:  # then the other iterations of its step were not good after all
            self.trouble += 2 * settings.grad_accumulation_steps - 1
        elif self.admits(settings, loss):
            self.trouble = max(self.trouble - 1, 0)
        else:
            self.trouble += 1

    def admits(self, settings: Settings, loss: float) -> bool:
        """Whether this is the loss of a good iteration."""
        return math.isfinite(loss) and loss <= self.ceiling(settings)

    def has_diverged(self, settings: Settings) -> bool:
        """Whether the run must stop."""
        return self.trouble >= BAD_STEPS * settings.grad_accumulation_steps
