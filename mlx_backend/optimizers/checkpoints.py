"""Saving and restoring a run. A restore checks everything first, and then cannot fail."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map, tree_unflatten

import refopt
from mlx_backend.engine.checks import evaluates
from mlx_backend.engine.trees import locate
from mlx_backend.state.convert import fields_of, from_numpy, state_of, to_numpy
from mlx_backend.state.packing import Member
from mlx_backend.state.sharding import Sharding
from mlx_backend.state.store import COUNTERS, Entry, Ledger, read_entries
from refopt import Checkpoint, RecordError, interop, trees
from refopt.checkpoint import Slot
from refopt.records.files import FilePath, blaming, read_item
from refopt.records.items import Precision
from refopt.trees import Tree


class Checkpointing:
    """The part of an optimizer that saves and loads. `model` is a Module or a tree of arrays."""

    _ledger: Ledger
    _sharding: Sharding
    _schedule: Any
    _patterns_checked: bool

    def save(self, path: FilePath, model: Tree = None, precision: Precision | None = None) -> None:
        """Write the run to a file, atomically. If state is sharded, every rank must call this.

        `precision` converts the moments, as in `refopt.into_item`. The default keeps every bit.
        """
        checkpoint = self.checkpoint(model)
        self._sharding.on_first_rank(lambda: refopt.save(path, checkpoint, precision))

    def load(self, path: FilePath, model: Tree = None, keep_hyperparameters: bool = False) -> None:
        """Go on from a saved run. If the file does not fit, RecordError, and nothing changes.

        The saved hyperparameters apply, with a warning where they differ from this optimizer's,
        unless `keep_hyperparameters` is set.
        """
        with blaming(path):
            saved = Checkpoint.from_item(read_item(path, copy=False))
            self.prepare_restore(saved, model, keep_hyperparameters)()

    def checkpoint(self, model: Tree = None) -> Checkpoint:
        """The run in the form that the reference continues from, and that `save` writes."""
        settings, state = self._current_settings(), self._ledger.state
        self._sharding.inspect(model)
        entries = self._sharding.gather_entries(self._ledger)
        leaves = None if model is None else self._sharding.gather_parameters(_leaves(model))
        mx.eval(state, [entry.fields for entry in entries], leaves)
        states, slots = {}, {}
        for entry in entries:
            path, shape, dtype, group, sparse, _ = entry.member
            states[path] = state_of(settings.rule_for(path, group)[0], entry)
            slots[path] = Slot(shape, dtype, group, entry.history, sparse)  # type: ignore[arg-type]
        measured = np.array(state["grad_norm"]) if settings.clipping.measures else None
        counters = {name: state[name].item() for name in COUNTERS}
        groups = {path: settings.group_of(path, x) for path, x in (leaves or {}).items()}
        return Checkpoint(
            settings.without_code(groups | {path: slot.group for path, slot in slots.items()}),
            refopt.OptimizerState(parameters=states, grad_norm=measured, **counters),
            slots,
            None if leaves is None else {path: to_numpy(x) for path, x in leaves.items()},
            scheduled=self._schedule is not None,
        )

    def restore(
        self, checkpoint: Checkpoint, model: Tree = None, keep_hyperparameters: bool = False
    ) -> None:
        """`load`, from a checkpoint in memory, such as one from `refopt.interop.from_torch`."""
        self.prepare_restore(checkpoint, model, keep_hyperparameters)()

    def mlx_state(self) -> dict[str, Any]:
        """The state for the optimizer of the same name in `mlx.optimizers`."""
        flat = interop.to_mlx(self.checkpoint())
        return tree_unflatten([(path, from_numpy(array)) for path, array in flat.items()])

    def prepare_restore(self, saved: Checkpoint, model: Tree, keep: bool) -> Callable[[], None]:
        """Check and convert a checkpoint. Only calling the result changes anything."""
        own, sharding = self._current_settings(), self._sharding
        if type(saved.optimizer.rule) is not type(own.rule):
            found, needed = (type(o.rule).__name__ for o in (saved.optimizer, own))
            raise RecordError(f"it holds the state of {found}, but this optimizer is {needed}")
        sharding.inspect(model)
        leaves = {} if model is None else _leaves(model)
        weights = self._weights(saved, leaves) if model is not None else {}
        known = sharding.whole_shapes(self._ledger)
        if model is None and known:
            _compare({path: slot.shape for path, slot in saved.slots.items()}, known, "optimizer")
        settings = own if keep else _with_own_predicates(saved.optimizer, own)
        counts = {s.step: mx.array(s.step, mx.uint64) for s in saved.state.parameters.values()}
        entries = []
        for path, slot in saved.slots.items():
            state, x = saved.state.parameters[path], leaves.get(sharding.local_path(path))
            wide = mx.default_device() == mx.cpu if x is None else x.dtype == mx.float64
            dtype = "float32" if slot.dtype == "float64" and not wide else slot.dtype
            member = Member(path, slot.shape, dtype, slot.group, slot.sparse)
            if keep:
                member = member._replace(group=_group_in(own, member, x))
            _check_fit(path, settings.rule_for(path, member.group)[0], slot, state)
            history = slot.cohort, state.step
            entries.append(Entry(member, history, counts[state.step], fields_of(state, wide)))
        places = [(*locate(model, path), x) for path, x in weights.items()]
        totals = {name: mx.array(getattr(saved.state, name), mx.uint64) for name in COUNTERS}
        totals["learning_rate"] = mx.array(settings.rule.learning_rate)
        totals["grad_norm"] = from_numpy(np.asarray(saved.state.grad_norm or 0, np.float32))
        if not keep and (changes := self._changes(saved, own)):
            warnings.warn(
                f"the saved hyperparameters apply: {'; '.join(changes)}. "
                "Pass keep_hyperparameters=True to keep this optimizer's.",
                stacklevel=3,
            )

        def commit() -> None:
            self._ledger.rebuild(settings, sharding.scatter_entries(settings, entries))
            self._ledger.state.update(totals)
            self._patterns_checked |= not keep  # the saved ones were checked in their own run
            for owner, key, x in places:
                owner[key] = x
            mx.eval(self._ledger.state, weights)

        return commit

    def _weights(self, saved: Checkpoint, leaves: dict[str, mx.array]) -> dict[str, mx.array]:
        if saved.parameters is None:
            raise RecordError("it was saved without a model, so it has no parameters to load")
        shapes = dict(self._sharding.as_whole(path, x.shape) for path, x in leaves.items())
        _compare({path: x.shape for path, x in saved.parameters.items()}, shapes, "model")
        weights = {}
        for whole_path, array in saved.parameters.items():
            path = self._sharding.local_path(whole_path)
            array = self._sharding.own_part_of_parameter(path, array)
            weights[path] = from_numpy(array, leaves[path].dtype == mx.float64)
        return weights

    def _current_settings(self) -> refopt.Optimizer:
        """The settings with the present rate, which lives in the state as a float32."""
        settings, rate = self._ledger.settings, np.float32(self._ledger.state["learning_rate"])
        if np.float32(settings.rule.learning_rate) == rate:
            return settings
        return replace(
            settings, rule=replace(settings.rule, learning_rate=max(float(str(rate)), 0))
        )

    def _changes(self, saved: Checkpoint, own: refopt.Optimizer) -> list[str]:
        theirs = _with_own_predicates(saved.optimizer, own)
        new, old = (
            o.rule.settings()
            | o.clipping.settings()
            | {"groups": [vars(group) for group in o.groups], "manifolds": o.manifolds}
            for o in (theirs, own)
        )
        same = {"dialect"}
        if self._schedule or len({np.float32(o.rule.learning_rate) for o in (theirs, own)}) == 1:
            same.add("learning_rate")
        changes = [
            f"{k} is {new[k]}, not {old[k]}" for k in new if k not in same and new[k] != old[k]
        ]
        slots = saved.slots.items()
        members = (Member(path, slot.shape, slot.dtype, slot.group) for path, slot in slots)
        if own.groups and (moved := [m.path for m in members if _group_in(own, m) != m.group]):
            changes.append(f"{moved[0]!r} stays in the group that it was saved in")
        if saved.scheduled and not self._schedule:
            changes.append(
                "the run had a schedule and this optimizer has none, so the rate is fixed"
            )
        if self._schedule and not saved.scheduled:
            changes.append("the run had a fixed rate, but this optimizer's schedule stays in force")
        return changes

    def _assign_state(self, state: dict[str, Any]) -> None:
        """Take over a `state`, ours or that of `mlx.optimizers`."""
        ledger, layout = self._ledger, state.get("layout")
        if not isinstance(layout, mx.array):
            arrays = tree_map(lambda a: to_numpy(mx.array(a)), state)
            saved = interop.from_mlx(arrays, self._current_settings())
            with ledger.transaction():
                ledger.rebuild(ledger.settings, [])
                self.prepare_restore(saved, None, keep=True)()
            ledger.state["learning_rate"] = mx.array(saved.optimizer.rule.learning_rate)
        elif evaluates(layout):
            entries = read_entries(state, ledger.settings, partial(_group_in, ledger.settings))
            totals = {name: state[name] for name in (*COUNTERS, "learning_rate", "grad_norm")}
            ledger.rebuild(ledger.settings, entries)
            ledger.state.update(totals)
        elif layout.shape == ledger.state["layout"].shape:
            ledger.state.update(tree_map(lambda a: a, state))
        else:
            raise RecordError(
                "inside mx.compile, only this optimizer's latest state can be assigned"
            )


def _group_in(settings: refopt.Optimizer, member: Member, x: mx.array | None = None) -> int | None:
    """The group of a parameter. Without its value, a predicate sees its shape and dtype."""
    stand_in = mx.zeros(member.shape, getattr(mx, member.dtype)) if x is None else x
    return settings.group_of(member.path, stand_in)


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
