"""Reads and changes the states of single parameters, in the form of `mlx_backend.state.entries`.

A change that leaves the layout as it is goes straight into the packs, and nothing traces again.
Any other waits under "edited" until `settle`, so that many of them lay the state out only once,
and so that a resized parameter can get its moments one at a time.
"""

from collections import defaultdict
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_backend.contract.fields import Fields, stored_fields
from mlx_backend.kernels.workarounds import has_value
from mlx_backend.state.entries import (
    COHORT,
    MISSED_STEPS,
    PARTIAL,
    Entries,
    entries_of,
    read_entries,
)
from mlx_backend.state.packing import Pack
from mlx_backend.state.store import ParameterState, StateStore


def has_state(store: StateStore, path: str) -> bool:
    """Whether anything is held for this path."""
    return bool(store.state["edited"].get(path, path in store.members))


def read(store: StateStore, path: str) -> Entries:
    """A parameter's entries, or none if the path has no state."""
    if path in store.state["edited"] or path not in store.members:
        return dict(store.state["edited"].get(path, {}))
    member, step, counts = store.members[path], store.state["step"], store.state["counts"]
    fields = member.read(store[member.pack])
    entries = entries_of(member.rule, member.info, fields, path in store.complex_paths)
    slot = store.slots[path]
    is_known = store.may_lag and has_value([step, counts])
    if entries and (np.asarray(counts)[slot] != step.item() if is_known else store.may_lag):
        entries[MISSED_STEPS] = (step - counts[slot]).astype(mx.int64)
    if entries and member.cohort:
        entries[COHORT] = mx.array(member.cohort)
    return entries


def parsed(store: StateStore, path: str, entries: Entries) -> ParameterState:
    """The state that these entries stand for, without its count. Raises RecordError if none."""
    known = store.parameters.get(path)
    is_alike = known and known.partial == (PARTIAL in entries)
    info, fields = read_entries(store.settings, path, entries, known if is_alike else None)
    cohort = 0
    if COHORT in entries:
        present = store.members[path].cohort if path in store.members else 0
        cohort = int(entries[COHORT]) if has_value(entries[COHORT]) else present
    return ParameterState(info, cohort, 0, fields)


def fits_packs(
    store: StateStore, edits: dict[str, Entries], states: dict[str, ParameterState]
) -> bool:
    """Whether each of these paths either has no state and gets none, or keeps its place."""

    def keeps_place(path: str) -> bool:
        state, member = states.get(path), store.members.get(path)
        is_known = state and member and path not in store.state["edited"]
        return bool(is_known and (state.info, state.cohort) == (member.info, member.cohort))  # type: ignore[union-attr]

    return all(keeps_place(path) for path in edits if edits[path] or has_state(store, path))


def write(
    store: StateStore, edits: dict[str, Entries], states: dict[str, ParameterState], counts: bool
) -> None:
    """Give each path its entries, of which `states` has those that are whole.

    Without `counts`, the steps that these parameters have taken are known to stay the same.
    """
    if fits_packs(store, edits, states):
        _write_into_packs(store, {path: state.fields for path, state in states.items()})
        _write_counts(store, {path: edits[path] for path in states if counts})
        return
    store.force_retrace()
    for path, entries in edits.items():
        if entries or has_state(store, path):
            store.state["edited"][path] = entries
            store.outline.add_path(path)


def settle(store: StateStore) -> None:
    """Pack what has been edited. Raises RecordError if a parameter's state is not whole."""
    if edits := store.state["edited"]:
        given = {path: entries for path, entries in edits.items() if entries}
        lay_out(store, edits, [parsed(store, path, entries) for path, entries in given.items()])


def lay_out(store: StateStore, edits: dict[str, Entries], states: list[ParameterState]) -> None:
    """Make new packs, in which these states stand in place of those of the edited paths."""
    kept = [
        state._replace(cohort=store.members[state.info.path].cohort)
        for state in (store.unpacked() if store.members.keys() - edits.keys() else [])
        if state.info.path not in edits
    ]
    store.rebuild(store.settings, kept + states)
    store.complex_paths |= {
        path
        for path, entries in edits.items()
        if any(array.dtype == mx.complex64 for array in entries.values())
    }
    _write_counts(store, {state.info.path: edits[state.info.path] for state in states}, is_new=True)


def set_step(store: StateStore, step: mx.array) -> None:
    """Change the optimizer's count. Each parameter stays as many steps behind it as it was."""
    state = store.state
    moved = (state["counts"] + step - state["step"]).astype(mx.int64)[:-1]
    counts = mx.concatenate([mx.maximum(moved, 0).astype(mx.uint64), mx.zeros(1, mx.uint64)])
    state.update(store.without_plan(), step=step, counts=counts)


def _write_into_packs(store: StateStore, given: dict[str, Fields]) -> None:
    by_pack: dict[Pack, list[str]] = defaultdict(list)
    for path in given:
        by_pack[store.members[path].pack].append(path)
    for pack, paths in by_pack.items():
        fields = store[pack]
        if len(paths) == len(pack.members):
            fields = pack.join(store.members[paths[0]].rule, [given[m.path] for m in pack.members])
        else:
            for member in map(store.members.__getitem__, paths):
                path, shape, dtype, *_ = member.info
                own = stored_fields(member.rule, shape, dtype, given[path])
                fields = member.written(fields, own)
        store.state["packs"][store.names[pack]] = fields


def _write_counts(store: StateStore, edits: dict[str, Entries], is_new: bool = False) -> None:
    is_whole = len(edits) == len(store.members)
    if any(MISSED_STEPS in entries for entries in edits.values()):
        store.let_lag()
    if not edits or not (store.may_lag or is_whole or is_new):
        return
    state, zero = store.state, mx.array(0, mx.int64)
    state.update(store.without_plan())
    missed = [entries.get(MISSED_STEPS, zero).astype(mx.int64) for entries in edits.values()]
    own = mx.maximum(state["step"].astype(mx.int64) - mx.stack(missed).flatten(), 0)
    # A gather, since Metal scatters no 64-bit integers.
    sources = np.arange(len(store.slots) + 1)
    sources[[store.slots[path] for path in edits]] = len(sources) + np.arange(len(edits))
    old = mx.zeros(len(sources), mx.uint64) if is_whole else state["counts"]
    state["counts"] = mx.concatenate([old, own.astype(mx.uint64)])[mx.array(sources)]
    if store.may_lag:
        note_counts(store)


def note_counts(store: StateStore) -> None:
    """Have the store allow for whatever counts its state has been given."""
    counts = store.state["counts"]
    if not has_value(counts) or _any_group_differs(store, np.asarray(counts)):
        store.let_counts_part()


def _any_group_differs(store: StateStore, counts: Any) -> bool:
    sizes = [sum(len(pack.members) for pack in packs) for _, _, packs in store.step_groups]
    return any(own.min() != own.max() for own in np.split(counts, np.cumsum(sizes))[:-1])
