"""A run as the reference's checkpoints, one for each optimizer. The first holds the model."""

import functools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.engine import batch_axes
from mlx_backend.kernels import device
from mlx_backend.kernels.dtypes import to_numpy
from mlx_backend.optimizers import models
from mlx_backend.optimizers.checkpoints import Part, check_shapes
from mlx_backend.optimizers.settings import RATE
from mlx_backend.state import editing, tree_values
from mlx_backend.state.accumulated import ACCUMULATED, is_spent
from mlx_backend.state.convert import state_of
from mlx_backend.state.sharding import Sharding
from mlx_backend.state.store import COUNTERS
from mlx_backend.state.tree_values import TREE_VALUES
from refopt import Checkpoint, trees
from refopt.arrays import Array
from refopt.checkpoint import Slot, rule_finder
from refopt.narrow import TOP_LEVEL, Blocks
from refopt.records.extras import MlxArray, mapped
from refopt.stepping import unstarted
from refopt.trees import Tree

INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}


def checkpoints(
    parts: Sequence[Part], model: Tree, trainable_only: bool, extra: dict[Any, Any] | None
) -> list[Checkpoint]:
    """The run. `model` is a Module, a tree of arrays or None."""
    if extra is not None and type(extra) is not dict:
        raise TypeError(f"extra must be a plain dict, got {type(extra).__name__}")
    if trainable_only and model is None:
        raise ValueError("trainable_only=True needs the model")
    for part in parts:
        if model is not None:
            part.stepper.refuse_while_evaluating("saving the run")
        part.sharding.inspect(model)
        with device.entered(part.stepper.place):
            editing.settle(part.stepper.store)
    leaves: dict[str, mx.array] = {}
    of_the_run: dict[str, Any] = {"extra": mapped(extra or {}, _recorded)}
    if model is not None:
        sharding = leading(parts)
        leaves = sharding.gather_parameters(_saved_leaves(parts, model, trainable_only))
        mx.eval(leaves)
        of_the_run["parameters"] = {path: to_numpy(x) for path, x in leaves.items()}
        of_the_run["random_keys"] = sharding.gather_keys(mx.random.state[0])  # type: ignore[index]
    return [_checkpoint(part, leaves, {} if i else of_the_run) for i, part in enumerate(parts)]


def leading(parts: Sequence[Part]) -> Sharding:
    """The sharding that decides which ranks share the run."""
    return next((part.sharding for part in parts if part.sharding.spans_ranks), parts[0].sharding)


def _saved_leaves(parts: Sequence[Part], model: Tree, trainable_only: bool) -> dict[str, mx.array]:
    leaves = trees.flatten(models.parameters_of(model))
    if not trainable_only:
        return leaves
    kept = models.changed_by_training(model)
    for part in parts:
        kept.update(part.stepper.store.slots, part.sharding.wholes)
    return {path: x for path, x in leaves.items() if path in kept}


def _checkpoint(part: Part, leaves: dict[str, mx.array], of_the_run: dict[str, Any]) -> Checkpoint:
    store, state = part.stepper.store, part.stepper.store.state
    with device.entered(part.stepper.place):
        settings, stored = part.hyperparameters.current(), part.sharding.gather_states(store)
    waiting = batch_axes.undecided(settings, (own.info for own in stored))
    settings = batch_axes.with_found(settings, dict.fromkeys(waiting))
    rule_for, slot_for = rule_finder(settings), functools.cache(Slot)
    states, slots, shared = {}, {}, tree_values.read(store)
    own = {k: v for k, v in state.get("own", {}).items() if not shared or k != TREE_VALUES}
    if is_spent(own.get(ACCUMULATED)):
        del own[ACCUMULATED]
    elif ACCUMULATED in own and part.sharding.spans_ranks:
        raise ValueError("each rank has accumulated gradients of its own: save after the step")
    for info, cohort, steps, fields in stored:
        states[info.path] = state_of(
            rule_for(info.path, info.group), info.shape, steps, fields, shared
        )
        slots[info.path] = slot_for(info.shape, info.dtype, info.group, cohort, info.sparse)
    measured = np.array(state["grad_norm"]) if settings.clipping.measures else None
    counters = {name: state[name].item() for name in COUNTERS}
    groups = {path: settings.group_of(path, x) for path, x in leaves.items() if path not in slots}
    return Checkpoint(
        settings.without_code(groups | {path: slot.group for path, slot in slots.items()}),
        refopt.OptimizerState(parameters=states, grad_norm=measured, **counters),
        slots,
        scheduled=RATE in part.hyperparameters.schedules,
        own_state=mapped(own, _recorded),
        **of_the_run,
    )


def _recorded(value: Any) -> Any:
    if isinstance(value, mx.array):
        return MlxArray(to_numpy(value))
    return value.copy() if type(value) is np.ndarray else value


def check_weights_fit(run: list[Checkpoint]) -> None:
    """Raise if `load` would refuse the run for the very model that it holds."""
    weights = run[0].parameters or {}
    for saved in run:
        check_shapes(saved, weights)


def check_has_trained_weights(run: list[Checkpoint]) -> None:
    """Raise if the run has trained a parameter that the tree it is saved with lacks."""
    for saved in run:
        for path in sorted(saved.slots.keys() - (run[0].parameters or {}).keys()):
            if saved.state.parameters[path].step:
                raise ValueError(
                    f"the run has trained {path!r}, whose values the tree lacks. Pass the Module "
                    "with trainable_only=True, or delete that parameter's state"
                )


def first_nan(run: list[Checkpoint]) -> str | None:
    """Words for a moment or a trained weight that has a NaN, if there is one."""
    weights = run[0].parameters or {}
    with np.errstate(all="ignore"):
        for saved in run:
            rule_for = rule_finder(saved.optimizer)
            for path, state in saved.state.parameters.items():
                slot = saved.slots[path]
                may_wait = unstarted(rule_for(path, slot.group).blank_state(slot.shape))
                for name, array in (*state.arrays().items(), ("value", weights.get(path))):
                    if array is not None and name not in may_wait and _has_nan(array):
                        return f"the {name} of parameter {path!r}"
    return None


def _has_nan(array: Array | Blocks) -> bool:
    """Unlike `np.isnan`, this needs no memory."""
    if isinstance(array, Blocks):  # which keep a NaN as their highest level
        return bool(array.top.max(initial=0) >= TOP_LEVEL)
    if infinity := INFINITY_BITS.get(array.dtype.type.__name__):
        positive, negative = (array.view(kind).max(initial=0) for kind in (np.int16, np.uint16))
        return bool(positive > infinity or negative > 0x8000 | infinity)
    squares = np.vdot(array, array).real
    return bool(squares != squares)
