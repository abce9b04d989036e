"""One optimizer and its checkpoint: whether they fit, and how the optimizer takes it over."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.contract.numbers import vectors_of
from mlx_backend.engine import batch_axes
from mlx_backend.engine.stepper import Stepper
from mlx_backend.kernels import device
from mlx_backend.kernels.dtypes import from_numpy
from mlx_backend.optimizers.hyperparameters import Hyperparameters
from mlx_backend.optimizers.settings import keeping_velocity, replaced
from mlx_backend.state import tree_values
from mlx_backend.state.accumulated import ACCUMULATED
from mlx_backend.state.convert import fields_of
from mlx_backend.state.loss_scale import LOSS_SCALING
from mlx_backend.state.packing import ParameterInfo
from mlx_backend.state.sharding import Sharding
from mlx_backend.state.store import COUNTERS, ParameterState, group_of
from refopt import Checkpoint, RecordError
from refopt.arrays import Array, Shape
from refopt.checkpoint import rule_finder
from refopt.clipping import LIMITS
from refopt.records.extras import MlxArray, mapped


class Part(NamedTuple):
    """One optimizer of a run."""

    hyperparameters: Hyperparameters
    stepper: Stepper

    @property
    def sharding(self) -> Sharding:
        """Who holds what of its state."""
        return self.stepper.sharding


def restoring(
    hyperparameters: Hyperparameters,
    stepper: Stepper,
    saved: Checkpoint,
    leaves: dict[str, mx.array] | None,
    keep: bool,
) -> Callable[[], None]:
    """Check a checkpoint. Only calling the result changes anything, and it may be called again.

    Args:
        leaves: The model's arrays by path, if there is a model.
        keep: Whether the optimizer's own settings stay in force.
    """
    own, store, sharding = hyperparameters.current(), stepper.store, stepper.sharding
    if type(saved.optimizer.rule) is not type(own.rule):
        found, needed = (type(o.rule).__name__ for o in (saved.optimizer, own))
        raise RecordError(f"it holds the state of {found}, but this optimizer is {needed}")
    if leaves is None:
        for path, shape in sharding.whole_shapes(store).items():
            if path in saved.slots:
                compare_shapes(path, saved.slots[path].shape, shape, "optimizer")
    settings = own if keep else settings_after(saved.optimizer, own)
    settings = batch_axes.as_saved(replace(settings, batch_axes=own.batch_axes), saved)
    states = _states(saved, sharding, leaves or {}, own if keep else None)
    with_velocity = {state.info.group for state in states if "velocity" in state.fields}
    settings = hyperparameters.ready_for_schedules(keeping_velocity(settings, with_velocity))
    copy.copy(sharding).share_anew(settings, [state.info for state in states])  # it may refuse
    totals: dict[str, Any] = {k: mx.array(getattr(saved.state, k), mx.uint64) for k in COUNTERS}
    totals["learning_rate"] = mx.array(settings.rule.learning_rate)
    totals["grad_norm"] = from_numpy(np.asarray(saved.state.grad_norm or 0, np.float32))
    schedules, entries = hyperparameters.schedules_within(settings), revived(saved.own_state)
    _check_scaling(entries, stepper.loss_scale is not None)
    if not stepper.loss_scale:
        entries.pop(LOSS_SCALING, None)
    if shared := tree_values.among([*saved.state.parameters.values()]):
        entries[tree_values.TREE_VALUES] = shared
    complex_paths = {path for path, x in (leaves or {}).items() if x.dtype == mx.complex64}

    def commit() -> None:
        if not keep:
            hyperparameters.varying = {**schedules}
            totals["numbers"] = vectors_of(settings)
            stepper.patterns_checked = True  # the saved ones were checked in their own run
        with device.entered(stepper.place):
            store.rebuild(settings, [])
            mx.synchronize()  # a step that is under way still holds the old arrays
            store.rebuild(settings, sharding.scatter_states(settings, states))
        store.state.update(totals)
        store.keep_own(entries)
        if stepper.loss_scale:
            stepper.loss_scale.is_in_use |= ACCUMULATED in entries
            stepper.loss_scale.entry()
        store.complex_paths |= complex_paths
        store.force_retrace()
        mx.eval(store.state)

    return commit


def _check_scaling(entries: dict[Any, Any], scales_loss: bool) -> None:
    """A loop scales its loss or does not, so a file cannot switch that on or off."""
    if ACCUMULATED in entries and (LOSS_SCALING in entries) != scales_loss:
        raise RecordError(
            f"its gradients were accumulated {'without' if scales_loss else 'with'} loss_scaling, "
            "so this optimizer would misread them"
        )


def _states(
    saved: Checkpoint, sharding: Sharding, leaves: dict[str, mx.array], own: refopt.Optimizer | None
) -> list[ParameterState]:
    """The states, as views of the checkpoint. With `own` settings, those decide the groups."""
    states, has_float64 = [], device.current().is_cpu
    rule_for = rule_finder(own or saved.optimizer)
    for path, slot in saved.slots.items():
        state, x = saved.state.parameters[path], leaves.get(sharding.local_path(path))
        info = ParameterInfo(path, slot.shape, slot.dtype, slot.group, slot.sparse)
        if slot.dtype == "float64" and not (has_float64 if x is None else x.dtype == mx.float64):
            info = info._replace(dtype="float32")
        if own:
            info = info._replace(group=group_of(own, info, x))
            check_fit(path, rule_for(path, info.group), slot.shape, state)
        fields: Any = fields_of(state)
        states.append(ParameterState(info, slot.cohort, state.step, fields))
    return states


def revived(values: dict[Any, Any]) -> dict[Any, Any]:
    """A user's own values as they were given, with arrays that no longer show the file."""

    def copied(value: Any) -> Any:
        if isinstance(value, MlxArray):
            return from_numpy(value.array, float64=True)
        return value.copy() if isinstance(value, np.ndarray) else value

    return mapped(values, copied)


def compare_shapes(path: str, saved: Any, present: Any, owner: str) -> None:
    """Raise unless a parameter has the same shape in the checkpoint and in its owner."""
    if saved != present:
        raise RecordError(f"parameter {path!r} has shape {saved} there, {present} in the {owner}")


def check_shapes(saved: Checkpoint, weights: Mapping[str, Array]) -> None:
    """Raise if a weight has moments that are for another shape."""
    for path, slot in saved.slots.items():
        if (x := weights.get(path)) is not None:
            shape = (*x.shape, 2) if x.dtype.kind == "c" else x.shape
            if shape != slot.shape and saved.state.parameters[path].arrays():
                raise RecordError(
                    f"parameter {path!r} has shape {x.shape}, but its state is for {slot.shape}"
                )


def check_fit(path: str, rule: refopt.Rule[Any], shape: Shape, state: refopt.State) -> None:
    """Raise RecordError unless the rule keeps such a state for a parameter of this shape."""
    try:
        rule.check_state(shape, state)
    except (TypeError, ValueError) as error:
        raise RecordError(f"parameter {path!r}: {error}") from None


def settings_after(saved: refopt.Optimizer, own: refopt.Optimizer) -> refopt.Optimizer:
    """The saved settings, with what a load never takes from an optimizer."""
    clipping = _with_own_guards(saved.clipping, own.clipping)
    return _with_own_manifolds(_with_own_predicates(replace(saved, clipping=clipping), own), own)


def _with_own_manifolds(saved: refopt.Optimizer, own: refopt.Optimizer) -> refopt.Optimizer:
    """A record has only the name of a user's manifold. The maps must be the optimizer's."""
    ours = own.all_manifolds()
    for place, manifold in saved.all_manifolds().items():
        if not manifold.is_code:
            continue
        if refopt.into_item(ours.get(place)) != refopt.into_item(manifold):
            raise RecordError(
                f"its run was on {manifold}, whose code no file holds. Make the optimizer with "
                "that manifold, or pass keep_hyperparameters=True"
            )
        if isinstance(place, str):
            saved = replace(
                saved, manifolds=(*(dict(saved.manifolds) | {place: ours[place]}).items(),)
            )
        else:
            saved = replaced(saved, place, "manifold", ours[place])
    return saved


def _with_own_guards(saved: refopt.Clipping, own: refopt.Clipping) -> refopt.Clipping:
    """One's own kind of limit and one's own skipping stay on."""
    clipping = saved
    if any(getattr(own, name) and not getattr(saved, name) for name in LIMITS):
        clipping = replace(own, skip_nonfinite=True) if saved.skips and not own.skips else own
    if own.skips and not clipping.skips:
        clipping = replace(clipping, skip_nonfinite=own.skip_nonfinite)
    return clipping


def _with_own_predicates(saved: refopt.Optimizer, own: refopt.Optimizer) -> refopt.Optimizer:
    """A record has a predicate only as the paths that it picked. Later ones need the code."""
    if len(saved.groups) != len(own.groups):
        return saved
    pairs = zip(saved.groups, own.groups, strict=True)
    groups = (
        theirs.matching(ours.match) if callable(ours.match) else theirs for theirs, ours in pairs
    )
    return replace(saved, groups=tuple(groups))
