"""Learning rates as functions of k, the number of steps taken before this one.

The first step sees k = 0, so a warm-up from 0 makes it a step of length 0. A skipped step does
not count. Names and arguments are those of `mlx.optimizers`.
"""

import bisect
from collections.abc import Callable, Sequence

import numpy as np

from refopt.validation import PositiveCount, conform

Schedule = Callable[[int], float]


def exponential_decay(init: float, decay_rate: float) -> Schedule:
    """init · decay_rate^k"""
    return lambda k: init * decay_rate**k


def step_decay(init: float, decay_rate: float, step_size: int) -> Schedule:
    """init · decay_rate^⌊k / step_size⌋"""
    conform("step_size", step_size, PositiveCount)
    return lambda k: init * decay_rate ** (k // step_size)


def linear_schedule(init: float, end: float, steps: int) -> Schedule:
    """A straight line from init at k = 0 to end at k = steps, and end from then on.

    >>> [linear_schedule(1.0, 0.0, 2)(k) for k in range(4)]
    [1.0, 0.5, 0.0, 0.0]
    """
    conform("steps", steps, PositiveCount)
    return lambda k: init + (end - init) * min(k, steps) / steps


def cosine_decay(init: float, decay_steps: int, end: float = 0.0) -> Schedule:
    """Half a cosine from init at k = 0 to end at k = decay_steps, and end from then on."""
    conform("decay_steps", decay_steps, PositiveCount)

    def schedule(k: int) -> float:
        half_range = (init - end) / 2
        return end + half_range + half_range * np.cos(np.pi * min(k, decay_steps) / decay_steps)

    return schedule


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """One schedule after another. Each counts from 0 at the boundary where it takes over."""
    if len(boundaries) != len(schedules) - 1 or list(boundaries) != sorted(boundaries):
        raise ValueError("boundaries must rise, and be one fewer than schedules")

    def schedule(k: int) -> float:
        index = bisect.bisect_right(boundaries, k)
        return schedules[index](k - [0, *boundaries][index])

    return schedule
