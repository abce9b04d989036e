"""What a user is told when the saved settings are not the optimizer's own."""

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.optimizers.checkpoints import settings_after
from mlx_backend.optimizers.hyperparameters import Hyperparameters
from mlx_backend.optimizers.settings import RATE, numbers_in, with_number
from mlx_backend.state.packing import ParameterInfo
from mlx_backend.state.store import group_of
from refopt import Checkpoint
from refopt.clipping import LIMITS


def warning_about(hyperparameters: Hyperparameters, saved: Checkpoint) -> str | None:
    """The warning for loading this checkpoint with its hyperparameters, if one is due."""
    own = hyperparameters.current()
    after, theirs = settings_after(saved.optimizer, own), saved.optimizer.clipping
    kept = [name for name in LIMITS if getattr(own.clipping, name) and not getattr(theirs, name)]
    changes = _changes(hyperparameters, saved, own, after, kept)
    dropped = [name for name in LIMITS if kept and getattr(theirs, name)]
    changes += [f"the run's {name} is dropped, since there is only one limit" for name in dropped]
    if not changes:
        return None
    if not kept and own.clipping.skips and not theirs.skips:
        kept = ["skip_nonfinite"]
    changes += [f"this optimizer's {name} stays on, though the run had none" for name in kept]
    return (
        f"the saved hyperparameters apply: {'; '.join(changes)}. "
        "Pass keep_hyperparameters=True to keep this optimizer's."
    )


def _changes(
    hyperparameters: Hyperparameters,
    saved: Checkpoint,
    own: refopt.Optimizer,
    theirs: refopt.Optimizer,
    kept: list[str],
) -> list[str]:
    """How the saved settings differ from one's own. A schedule that stays in force is no change."""
    numbers, schedules = dict(numbers_in(theirs)), hyperparameters.schedules_within(theirs)
    compared = own
    for key in schedules:
        compared = with_number(compared, key, numbers[key])
    new, old = (
        o.rule.settings()
        | o.clipping.settings()
        | {"groups": [vars(group) for group in o.groups], "manifolds": o.manifolds}
        for o in (theirs, compared)
    )
    same = {"dialect"}
    if len({np.float32(o.rule.learning_rate) for o in (theirs, compared)}) == 1:
        same.add("learning_rate")
    changes = [f"{k} is {new[k]}, not {old[k]}" for k in new if k not in same and new[k] != old[k]]
    infos = (
        ParameterInfo(p, slot.shape, slot.dtype, slot.group) for p, slot in saved.slots.items()
    )
    if own.groups and (moved := [i.path for i in infos if group_of(own, i) != i.group]):
        changes.append(f"{moved[0]!r} stays in the group that it was saved in")
    if saved.scheduled and RATE not in schedules:
        changes.append("the run had a schedule and this optimizer has none, so the rate is fixed")
    if RATE in schedules and not saved.scheduled:
        changes.append("the run had a fixed rate, but this optimizer's schedule stays in force")
    # A file holds the value of a schedule's latest step, or of its next one if it was just set.
    steps = [mx.array(max(saved.state.step - back, 0), mx.uint64) for back in (0, 1)]
    for key, schedule in schedules.items():
        if key == RATE or key.name in kept:
            continue
        expected = [float(schedule(step)) for step in steps]
        if not np.isclose(numbers[key], expected, rtol=1e-5, atol=1e-9).any():
            changes.append(
                f"{key.name} was {numbers[key]:g}, but this optimizer's schedule stays in force"
            )
    return changes
