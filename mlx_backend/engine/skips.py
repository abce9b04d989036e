"""Notices a run in which every step is skipped, without making an ordinary step wait."""

from collections import deque

import mlx.core as mx

from mlx_backend.kernels.workarounds import has_value

MOST_IN_A_ROW = 100
HALF = MOST_IN_A_ROW // 2


class SkipWatch:
    """Keeps the count of skipped steps as it was before each of the latest steps.

    The older half of those were computed long ago. Only if all of them were skips does it read
    the newest count, which waits for the device.
    """

    def __init__(self) -> None:
        self._counts: deque[mx.array] = deque(maxlen=MOST_IN_A_ROW)

    def after_step(self, before: mx.array, after: mx.array) -> None:
        """Raise if this step made the run of skipped ones too long."""
        counts = self._counts
        counts.append(before)
        if len(counts) < MOST_IN_A_ROW or not _has_risen(counts[0], counts[HALF], HALF):
            return
        if _has_risen(counts[0], after, MOST_IN_A_ROW):
            counts.clear()
            raise FloatingPointError(
                f"the last {MOST_IN_A_ROW} steps were all skipped, because their gradients were "
                "not finite or too large to square. The run has probably diverged"
            )


def _has_risen(old: mx.array, new: mx.array, by: int) -> bool:
    return has_value([old, new]) and int(new) - int(old) == by
