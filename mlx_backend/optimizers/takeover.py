"""The warning for a state that `mlx.optimizers` has trained under other defaults."""

import itertools
import sys
import traceback
import warnings
from collections.abc import Collection
from typing import Any

import refopt

# In these MLX's defaults differ from ours, but a run that is under way does not show it.
ONLY_AT_THE_START = ("shared_step", "damp_first_step")


def warn_of_dialect(settings: refopt.Optimizer, chosen: Collection[str]) -> bool:
    """Warn, and say so, if a setting that the user did not choose differs from MLX's default."""
    main = settings.rule
    differences = _differences(main, chosen)
    for number, group in enumerate(settings.groups):
        if group.rule or group.like:
            own = _differences(group.rule_beside(main), group.settings)
            differences += [f"{text}, in group {number}" for text in own]
    if differences:
        warnings.warn(
            f"this state is from mlx.optimizers, whose defaults differ: {'; '.join(differences)}. "
            "That can change the steps by up to ten times. To go on as MLX would, use "
            f'{type(main).__name__}.like("mlx", ...), and like="mlx" in a Group with its own rule',
            stacklevel=_depth_of_user(),
        )
    return bool(differences)


def _differences(rule: refopt.Rule[Any], chosen: Collection[str]) -> list[str]:
    return [
        f"{name}={getattr(rule, name)} here and {theirs} there"
        for name, theirs in rule.DIALECTS.get("mlx", {}).items()
        if getattr(rule, name) != theirs and name not in (*chosen, *ONLY_AT_THE_START)
    ]


def _depth_of_user() -> int:
    frames = traceback.walk_stack(sys._getframe(1))
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return 1 + len(list(itertools.takewhile(lambda name: name.startswith("mlx_backend."), modules)))
