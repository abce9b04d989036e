"""The store's own dict, as a compiled function hands it on and as version 0.1.0 flattened it."""

import json
import zlib
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map, tree_unflatten

import refopt
from mlx_backend.kernels.workarounds import has_value
from mlx_backend.state.editing import note_counts
from mlx_backend.state.epochs import EPOCH
from mlx_backend.state.packing import Pack, ParameterInfo
from mlx_backend.state.store import TOTALS, ParameterState, StateStore, group_of
from mlx_backend.state.tree_edits import as_array
from refopt.trees import flatten, naming


def as_packed(state: Any) -> dict[str, Any] | None:
    """The state if it is such a dict, nested again if its keys are flat."""
    if type(state) is not dict or not state.keys() >= {"layout", *TOTALS}:
        return None
    is_flat = any("." in str(key) for key in state)
    return tree_unflatten(state) if is_flat else state


def adopt_packed(store: StateStore, state: dict[str, Any]) -> None:
    """Take over such a dict. Of the numbers it brings the rate, as a state of MLX does."""
    state = tree_map(lambda leaf: as_array("", leaf) if hasattr(leaf, "shape") else leaf, state)
    if not has_value(state["layout"]):
        if EPOCH not in state or state[EPOCH].size != store.state[EPOCH].size:
            raise refopt.RecordError(
                "inside mx.compile, only this optimizer's latest state can be assigned"
            )
        store.state.pop("own", None)
        store.state.update(state)
        return
    if _has_the_same_packs(store, state):
        store.state.update(tree_map(lambda _, new: new, _packs_of(store.state), state))
        store.state.update({"layout": state["layout"], EPOCH: store.epochs.present()})
    else:
        store.rebuild(store.settings, _read_states(state, store.settings))
    if not has_value(store.state["numbers"]):  # a compiled function has left its own behind
        store.state["numbers"] = state["numbers"]
    store.state.update({name: state[name] for name in TOTALS}, edited=state.get("edited", {}))
    store.state.update(store.without_plan())
    store.keep_own(state.get("own", {}))
    store.let_lag()
    note_counts(store)


def _packs_of(state: dict[str, Any]) -> dict[str, Any]:
    return {name: state.get(name) for name in ("packs", "counts")}


def _has_the_same_packs(store: StateStore, state: dict[str, Any]) -> bool:
    given, own = (
        {path: (a.shape, a.dtype) for path, a in flatten(_packs_of(tree)).items()}
        for tree in (state, store.state)
    )
    is_settled = not state.get("edited") and not store.state["edited"] and "edited" in state
    text = np.asarray(state["layout"]).tobytes()
    return is_settled and given == own and text == store.layout_text


def _read_states(state: dict[str, Any], settings: refopt.Optimizer) -> list[ParameterState]:
    states: list[ParameterState] = []
    try:
        layout, counts = _read_layout(state["layout"]), state.get("counts", [])
        if not isinstance(counts, mx.array):  # format version 1 has one count for each cohort
            counts = mx.array([counts[cohort] for cohort, pack in layout for _ in pack.members])
        steps: Any = counts.tolist()
        for number, (cohort, pack) in enumerate(layout):
            infos = [info._replace(group=group_of(settings, info)) for info in pack.members]
            # Flattening a tree drops its empty dicts.
            arrays = state.get("packs", {}).get(f"p{number}", {})
            each = {}
            for position, info in enumerate(infos):
                rule = settings.rule_for(info.path, info.group)[0]
                if rule not in each:
                    with naming(info.path):
                        each[rule] = pack.split_fields(rule, arrays)
                states.append(
                    ParameterState(info, cohort, steps[len(states)], each[rule][position])
                )
    except (LookupError, TypeError, ValueError, zlib.error) as error:
        raise refopt.RecordError(f"the state does not fit this optimizer: {error}") from None
    return states


def _read_layout(text: mx.array) -> list[tuple[int, Pack]]:
    """Each pack, after the number of its cohort."""
    cohorts = json.loads(zlib.decompressobj().decompress(np.asarray(text).tobytes()))
    return [
        (cohort, Pack(tuple(ParameterInfo(m[0], tuple(m[1]), *m[2:]) for m in members)))
        for cohort, packs in enumerate(cohorts)
        for (members,) in packs
    ]
