"""Saving and restoring a run. A restore checks everything first, and then cannot fail."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import refopt
from mlx_backend.engine.stepper import Stepper
from mlx_backend.engine.trees import locate
from mlx_backend.kernels import device
from mlx_backend.kernels.dtypes import from_numpy, to_numpy
from mlx_backend.optimizers.hyperparameters import Hyperparameters
from mlx_backend.optimizers.settings import RATE, numbers_in, with_number
from mlx_backend.state.convert import fields_of, state_of
from mlx_backend.state.numbers import vectors_of
from mlx_backend.state.packing import ParameterInfo
from mlx_backend.state.sharding import Sharding
from mlx_backend.state.store import COUNTERS, ParameterState
from refopt import Checkpoint, RecordError, trees
from refopt.checkpoint import Slot
from refopt.trees import Tree


def checkpoint(hyperparameters: Hyperparameters, sharding: Sharding, model: Tree) -> Checkpoint:
    """The run as the reference's record. `model` is a Module, a tree of arrays or None."""
    settings, state = hyperparameters.current(), hyperparameters.store.state
    sharding.inspect(model)
    stored = sharding.gather_states(hyperparameters.store)
    leaves = None if model is None else sharding.gather_parameters(_leaves(model))
    mx.eval(state, [own.fields for own in stored], leaves)
    states, slots = {}, {}
    for own in stored:
        path, shape, dtype, group, sparse, _ = own.info
        states[path] = state_of(settings.rule_for(path, group)[0], own)
        slots[path] = Slot(shape, dtype, group, own.cohort, sparse)  # type: ignore[arg-type]
    measured = np.array(state["grad_norm"]) if settings.clipping.measures else None
    counters = {name: state[name].item() for name in COUNTERS}
    groups = {path: settings.group_of(path, x) for path, x in (leaves or {}).items()}
    return Checkpoint(
        settings.without_code(groups | {path: slot.group for path, slot in slots.items()}),
        refopt.OptimizerState(parameters=states, grad_norm=measured, **counters),
        slots,
        None if leaves is None else {path: to_numpy(x) for path, x in leaves.items()},
        scheduled=RATE in hyperparameters.schedules,
    )


def restoring(
    hyperparameters: Hyperparameters, stepper: Stepper, saved: Checkpoint, model: Tree, keep: bool
) -> Callable[[], None]:
    """Check and convert a checkpoint. Only calling the result changes anything."""
    own, store, sharding = hyperparameters.current(), stepper.store, stepper.sharding
    if type(saved.optimizer.rule) is not type(own.rule):
        found, needed = (type(o.rule).__name__ for o in (saved.optimizer, own))
        raise RecordError(f"it holds the state of {found}, but this optimizer is {needed}")
    sharding.inspect(model)
    leaves = {} if model is None else _leaves(model)
    weights = _weights(sharding, saved, leaves) if model is not None else {}
    known = sharding.whole_shapes(store)
    if model is None and known:
        _compare({path: slot.shape for path, slot in saved.slots.items()}, known, "optimizer")
    settings = own if keep else _with_own_predicates(saved.optimizer, own)
    states, has_float64 = [], device.current().is_cpu
    for path, slot in saved.slots.items():
        state, x = saved.state.parameters[path], leaves.get(sharding.local_path(path))
        wide = has_float64 if x is None else x.dtype == mx.float64
        dtype = "float32" if slot.dtype == "float64" and not wide else slot.dtype
        info = ParameterInfo(path, slot.shape, dtype, slot.group, slot.sparse)
        if keep:
            info = info._replace(group=group_in(own, info, x))
        _check_fit(path, settings.rule_for(path, info.group)[0], slot, state)
        states.append(ParameterState(info, slot.cohort, state.step, fields_of(state, wide)))
    places = [(*locate(model, path), x) for path, x in weights.items()]
    totals: dict[str, Any] = {k: mx.array(getattr(saved.state, k), mx.uint64) for k in COUNTERS}
    totals["learning_rate"] = mx.array(settings.rule.learning_rate)
    totals["grad_norm"] = from_numpy(np.asarray(saved.state.grad_norm or 0, np.float32))
    if not keep and (changes := _changes(hyperparameters, saved, own)):
        warnings.warn(
            f"the saved hyperparameters apply: {'; '.join(changes)}. "
            "Pass keep_hyperparameters=True to keep this optimizer's.",
            stacklevel=4,
        )

    def commit() -> None:
        if not keep:
            hyperparameters.varying = {**hyperparameters.schedules_within(settings)}
            totals["numbers"] = vectors_of(settings)
            stepper.patterns_checked = True  # the saved ones were checked in their own run
        with device.entered(stepper.place):
            store.rebuild(settings, sharding.scatter_states(settings, states))
        store.state.update(totals)
        for owner, key, x in places:
            owner[key] = x
        mx.eval(store.state, weights)

    return commit


def _weights(
    sharding: Sharding, saved: Checkpoint, leaves: dict[str, mx.array]
) -> dict[str, mx.array]:
    if saved.parameters is None:
        raise RecordError("it was saved without a model, so it has no parameters to load")
    shapes = dict(sharding.as_whole(path, x.shape) for path, x in leaves.items())
    _compare({path: x.shape for path, x in saved.parameters.items()}, shapes, "model")
    weights = {}
    for whole_path, array in saved.parameters.items():
        path = sharding.local_path(whole_path)
        array = sharding.own_part_of_parameter(path, array)
        weights[path] = from_numpy(array, leaves[path].dtype == mx.float64)
    return weights


def _changes(
    hyperparameters: Hyperparameters, saved: Checkpoint, own: refopt.Optimizer
) -> list[str]:
    """How the saved settings differ from one's own. A schedule that stays in force is no change."""
    theirs = _with_own_predicates(saved.optimizer, own)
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
    if own.groups and (moved := [i.path for i in infos if group_in(own, i) != i.group]):
        changes.append(f"{moved[0]!r} stays in the group that it was saved in")
    if saved.scheduled and RATE not in schedules:
        changes.append("the run had a schedule and this optimizer has none, so the rate is fixed")
    if RATE in schedules and not saved.scheduled:
        changes.append("the run had a fixed rate, but this optimizer's schedule stays in force")
    # A file holds the value of a schedule's latest step, or of its next one if it was just set.
    steps = [mx.array(max(saved.state.step - back, 0), mx.uint64) for back in (0, 1)]
    for key, schedule in schedules.items():
        expected = [float(schedule(step)) for step in steps]
        if key != RATE and not np.isclose(numbers[key], expected, rtol=1e-5, atol=1e-9).any():
            changes.append(
                f"{key.name} was {numbers[key]:g}, but this optimizer's schedule stays in force"
            )
    return changes


def group_in(
    settings: refopt.Optimizer, info: ParameterInfo, x: mx.array | None = None
) -> int | None:
    """The group of a parameter. Without its value, a predicate sees its shape and dtype."""
    stand_in = mx.zeros(info.shape, getattr(mx, info.dtype)) if x is None else x
    return settings.group_of(info.path, stand_in)


def _leaves(model: Tree) -> dict[str, mx.array]:
    return trees.flatten(model.parameters() if isinstance(model, nn.Module) else model)


def _compare(saved: dict[str, Any], present: dict[str, Any], owner: str) -> None:
    for path in sorted(saved.keys() | present.keys()):
        if path not in saved:
            raise RecordError(f"it lacks the {owner}'s parameter {path!r}")
        if path not in present:
            raise RecordError(f"it has a parameter {path!r} that the {owner} lacks")
        if saved[path] != present[path]:
            raise RecordError(
                f"parameter {path!r} has shape {saved[path]} there, {present[path]} in the {owner}"
            )


def _check_fit(path: str, rule: refopt.Rule[Any], slot: Slot, state: refopt.State) -> None:
    try:
        rule.check_state(slot.shape, state)
    except (TypeError, ValueError) as error:
        raise RecordError(f"parameter {path!r}: {error}") from None


def _with_own_predicates(saved: refopt.Optimizer, own: refopt.Optimizer) -> refopt.Optimizer:
    """A record has a predicate only as the paths that it picked. Later ones need the code."""
    if len(saved.groups) != len(own.groups):
        return saved
    pairs = zip(saved.groups, own.groups, strict=True)
    groups = (
        theirs.matching(ours.match) if callable(ours.match) else theirs for theirs, ours in pairs
    )
    return replace(saved, groups=tuple(groups))
