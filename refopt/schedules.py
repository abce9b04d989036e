"""Learning rates as functions of k, the number of steps taken before this one.

The first step sees k = 0, so a warm-up from 0 makes it a step of length 0. A skipped step does
not count. Names and arguments are those of `mlx.optimizers`, where it has the schedule.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from refopt.validation import Count, NonNegative, PositiveCount, conform

Schedule = Callable[[int], float]
DecayShape = Literal["linear", "cosine", "1-sqrt"]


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


def warmup_stable_decay(
    peak: float,
    warmup_steps: int,
    stable_steps: int,
    decay_steps: int,
    *,
    init: float = 0.0,
    end: float = 0.0,
    shape: DecayShape = "linear",
) -> Schedule:
    """A straight rise from init to peak, a stretch at peak, a fall to end, and end from then on.

    When the share p of the fall's steps is done, the share of its height that is left is 1 − p
    for "linear", (1 + cos(π · p)) / 2 for "cosine", and 1 − √p for "1-sqrt".

    >>> [warmup_stable_decay(1.0, 2, 1, 4)(k) for k in range(9)]
    [0.0, 0.5, 1.0, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """
    for name, value in {"peak": peak, "init": init, "end": end}.items():
        conform(name, value, NonNegative)
    conform("warmup_steps", warmup_steps, Count)
    conform("stable_steps", stable_steps, Count)
    conform("decay_steps", decay_steps, PositiveCount)
    conform("shape", shape, DecayShape)

    def schedule(k: int) -> float:
        if k < warmup_steps:
            return init + (peak - init) * k / warmup_steps
        start = warmup_steps + stable_steps
        p = min(max(k, start) - start, decay_steps) / decay_steps
        fallen = {"linear": p, "cosine": (1 - np.cos(np.pi * p)) / 2, "1-sqrt": np.sqrt(p)}[shape]
        return peak - (peak - end) * fallen

    return schedule


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """One schedule after another. Each counts from 0 at the boundary where it takes over."""
    if len(boundaries) != len(schedules) - 1 or list(boundaries) != sorted(boundaries):
        raise ValueError("boundaries must rise, and be one fewer than schedules")

    def schedule(k: int) -> float:
        index = bisect.bisect_right(boundaries, k)
        return schedules[index](k - [0, *boundaries][index])

    return schedule
