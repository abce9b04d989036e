"""Refuses the changes of a rate that a rule such as Rprop, which reads it once, would ignore."""

import mlx.core as mx

import refopt
from mlx_backend.kernels.workarounds import has_value
from mlx_backend.optimizers.settings import Key, followers, kind_in


def check_rate_is_read(settings: refopt.Optimizer, key: Key, value: object, step: mx.array) -> None:
    """Raise if this number is part of such a rate, and the value is a schedule or comes late."""
    if key.name not in ("learning_rate", "lr_scale"):
        return
    for kind in (kind_in(settings, group) for group in followers(settings, key)):
        if callable(value):
            kind.check_rate_may_change(f"{key.name} cannot follow a schedule")
        elif kind.READS_RATE_ONCE and (not has_value(step) or step):
            kind.check_rate_may_change(f"{key.name} can be set only before the first step")
