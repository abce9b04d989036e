"""Turns a change to a branch of `optimizer.state` into changes to single parameters.

Everything is checked before anything changes.
"""

from typing import Any, NamedTuple

import mlx.core as mx

from mlx_backend.contract.fields import RESIDUAL
from mlx_backend.kernels.workarounds import has_value
from mlx_backend.state import editing, switching
from mlx_backend.state.entries import (
    EXTRAS,
    MISSED_STEPS,
    SHAPE,
    Entries,
    moment_names,
    shown_moments,
)
from mlx_backend.state.sharding import Sharding
from mlx_backend.state.store import ParameterState, StateStore
from refopt import RecordError
from refopt.trees import BRANCHES, Tree, child_path, children


class Change(NamedTuple):
    """A change to the branch at `path`.

    Attributes:
        trees: New branches by their paths. None removes one.
        arrays: New entries of the parameter at `path` itself. None removes one.
    """

    path: str
    trees: dict[str, Tree]
    arrays: dict[Any, Any]


def edits_in(store: StateStore, change: Change) -> dict[str, Entries]:
    """The entries that each path will have. Those without any lose their state."""
    edits: dict[str, Entries] = {p: {} for top in change.trees for p in store.outline.below(top)}
    for top, tree in change.trees.items():
        if tree is not None:
            _collect(top, tree, edits)
    if change.arrays:
        edits[change.path] = _with_arrays(store, change.path, change.arrays)
    # A copy of the state has an empty dict at each further path of a shared parameter.
    copied = {p for top, tree in change.trees.items() if tree for p in _branches(top, tree)}
    for alias in [path for path in edits if path in store.holders]:
        holder, entries, edits[alias] = store.holders[alias], edits[alias], {}
        if entries:
            edits[holder] = edits.get(holder) or entries
        elif alias not in copied and holder not in edits and editing.has_state(store, holder):
            raise RecordError(f"{alias!r} is shared, and its state is held under {holder!r}")
    return edits


def apply(
    store: StateStore,
    sharding: Sharding,
    change: Change,
    edits: dict[str, Entries],
    step: mx.array | None,
    plan: mx.array | None,
) -> None:
    """Make the change. It may bring the optimizer's count, and the `plan` of a sharded state."""
    # A resized parameter gets its moments one at a time, and the next step checks the result.
    is_piecemeal = step is None and not change.trees
    states: dict[str, ParameterState] = {}
    for path in filter(edits.get, edits):
        try:
            states[path] = editing.parsed(store, path, edits[path])
        except RecordError:
            if not is_piecemeal:
                raise
    is_whole = step is not None and store.members.keys() | store.state["edited"] <= edits.keys()
    must_cut = sharding.shards_state and not all(state.info.partial for state in states.values())
    if must_cut and (not is_whole or any(state.info.partial for state in states.values())):
        raise RecordError("sharded state takes whole tensors only for all parameters at once")
    if plan is not None and has_value(plan):
        sharding.adopt(plan)
    elif plan is None and is_whole and not states:
        sharding.share_anew(store.settings, [])
    if strays := [
        p for p, state in states.items() if state.info.partial and p not in sharding.wholes
    ]:
        raise RecordError(f"{strays[0]!r} is one rank's part, which needs that rank's whole state")
    store.is_new = store.is_new and step is None
    if is_whole:
        store.state["step"] = step
    elif step is not None:
        editing.set_step(store, step)
    if must_cut:
        editing.lay_out(store, edits, sharding.scatter_states(store.settings, [*states.values()]))
    elif is_whole and not editing.fits_packs(store, edits, states):
        editing.lay_out(store, edits, [*states.values()])
    else:
        editing.write(store, edits, states, not is_piecemeal or MISSED_STEPS in change.arrays)
    _outline(store, change.trees)
    if change.trees:
        switching.forget(store, edits.keys() - {change.path})


def has_moments(tree: Tree, names: frozenset[str]) -> bool:
    """Whether a leaf of the tree has a moment's name."""
    return not names.isdisjoint(_keys_of_leaves(tree, None))


def may_be_state(tree: Tree, names: frozenset[str]) -> bool:
    """Whether a tree has moments, or like a layer without parameters has only empty dicts."""
    return has_moments(tree, names) or not (list(_keys_of_leaves(tree, None)) or tree in ([], ()))


def as_array(name: str, value: Any) -> mx.array:
    """An array with a handle of its own, so that what is done to the given one changes nothing."""
    if not isinstance(value, int | float) and not hasattr(value, "shape"):
        raise RecordError(f"{name!r} in an optimizer's state must be an array, got {value!r:.60}")
    return value.astype(value.dtype) if isinstance(value, mx.array) else mx.array(value)


def _keys_of_leaves(tree: Tree, key: Any) -> Any:
    if isinstance(tree, BRANCHES):
        for own, child in children(tree):
            yield from _keys_of_leaves(child, own)
    else:
        yield key


def _collect(path: str, tree: Tree, edits: dict[str, Entries]) -> None:
    for key, child in children(tree):
        if isinstance(child, BRANCHES):
            _collect(child_path(path, key), child, edits)
        else:
            edits.setdefault(path, {})[key] = as_array(child_path(path, key), child)


def _with_arrays(store: StateStore, path: str, arrays: dict[Any, Any]) -> Entries:
    entries, member = editing.read(store, path), store.members.get(path)
    shown = member and shown_moments(member.rule, member.info.shape).keys()
    names = shown or moment_names(store.settings)
    for key, value in arrays.items():
        if key not in names and key not in EXTRAS and key not in entries:
            has = f"the state there has {list(entries)}" if entries else "no parameter is there"
            raise RecordError(f"{child_path(path, key)!r} is no moment: {has}")
        old = entries.pop(key, None) if value is None else entries.get(key)
        if value is not None:
            entries[key] = as_array(child_path(path, key), value)
            if key not in EXTRAS and old is not None and old.shape != entries[key].shape:
                entries = {k: a for k, a in entries.items() if k not in (RESIDUAL, SHAPE)}
    has_removed = any(value is None for value in arrays.values())
    return {} if has_removed and entries.keys() <= EXTRAS else entries


def _outline(store: StateStore, trees: dict[str, Tree]) -> None:
    outline = store.outline
    for top, tree in trees.items():
        given = dict.fromkeys(_branches(top, tree))
        for path in [path for path in outline.below(top) if path not in given]:
            if not any(editing.has_state(store, below) for below in outline.below(path)):
                outline.remove(path)
                store.generation = object()  # the next step brings back the layers without state
        for path in given:
            outline.add_path(path)


def _branches(path: str, tree: Tree) -> Any:
    if isinstance(tree, BRANCHES):
        yield path
        for key, child in children(tree):
            yield from _branches(child_path(path, key), child)
