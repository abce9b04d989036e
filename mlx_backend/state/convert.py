"""Between the store's states and the reference's. No array is copied."""

from typing import Any

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.contract.fields import RESIDUAL, TOP, Fields, SavedFields
from mlx_backend.kernels.dtypes import to_numpy
from mlx_backend.state.store import ParameterState, StateStore
from refopt.arrays import Shape
from refopt.narrow import Blocks


def saved_states(store: StateStore) -> list[ParameterState]:
    """Every parameter's state with its step count, and with SavedFields for its fields."""
    mx.eval(store.state)
    steps = store.state["counts"].tolist()
    return [
        ParameterState(info, cohort, steps[store.slots[info.path]], fields)  # type: ignore[arg-type]
        for cohort, (rule, _, packs) in enumerate(store.step_groups)
        for pack in packs
        for info, fields in zip(pack.members, pack.saved_fields(rule, store[pack]), strict=True)
    ]


def state_of(
    rule: refopt.Rule[Any], shape: Shape, steps: Any, fields: Any, shared: Fields
) -> refopt.State:
    """One parameter's state in the reference's form, from its SavedFields and all TreeValues."""
    blank = rule.blank_state(shape)
    arrays = fields | {name: to_numpy(shared[name]) for name in blank.tree_values()}
    for name, moment in blank.arrays().items():
        if name + TOP in arrays:
            arrays[name] = Blocks(arrays[name], arrays.pop(name + TOP))
        elif name not in arrays:  # an empty parameter stores nothing
            arrays[name] = moment.astype(np.float32)
    return type(blank)(step=steps, **arrays)


def fields_of(state: refopt.State) -> SavedFields:
    """The inverse of `state_of`, without the TreeValues."""
    arrays = {} if state.residual is None else {RESIDUAL: state.residual}
    for name, moment in state.arrays().items():
        if isinstance(moment, Blocks):
            arrays |= {name: moment.codes, name + TOP: moment.top}
        elif name not in state.tree_values():
            arrays[name] = moment
    return arrays
