"""The schedules that `mlx.optimizers` lacks."""

import math
from collections.abc import Callable

import mlx.core as mx

import refopt
from refopt.schedules import DecayShape


def warmup_stable_decay(
    peak: float,
    warmup_steps: int,
    stable_steps: int,
    decay_steps: int,
    *,
    init: float = 0.0,
    end: float = 0.0,
    shape: DecayShape = "linear",
) -> Callable[[mx.array | int], mx.array]:
    """`refopt.schedules.warmup_stable_decay` for a step that is an array."""
    lengths = warmup_steps, stable_steps, decay_steps
    refopt.schedules.warmup_stable_decay(peak, *lengths, init=init, end=end, shape=shape)  # checks

    def schedule(step: mx.array | int) -> mx.array:
        # Steps are subtracted as integers, since float32 cannot tell late ones apart.
        k = mx.array(step).astype(mx.int64)
        steps_left = mx.clip(sum(lengths) - k, 0, decay_steps)
        left = steps_left / decay_steps
        if shape == "cosine":
            left = mx.square(mx.sin(math.pi / 2 * left))
        elif shape == "1-sqrt":
            left = left / (1 + mx.sqrt((decay_steps - steps_left) / decay_steps))
        rising = init + (peak - init) * (k / max(warmup_steps, 1))
        return mx.where(k < warmup_steps, rising, end + (peak - end) * left)

    return schedule
