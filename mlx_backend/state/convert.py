"""Between MLX's arrays and NumPy's, and between the ledger's entries and the reference's states."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.state.fields import RESIDUAL, TOP, Fields
from mlx_backend.state.store import Entry
from refopt.arrays import Array, dtype_named
from refopt.narrow import Blocks


def to_numpy(array: mx.array) -> Array:
    """A view of the array's memory, which keeps its values whatever is done to the array."""
    if array.dtype == mx.bfloat16:
        return np.asarray(array.view(mx.uint16)).view(dtype_named("bfloat16"))
    # A handle of its own keeps MLX from reusing the buffer after `array *= 2`.
    return np.asarray(array.astype(array.dtype))


def from_numpy(array: Array, float64: bool = False) -> mx.array:
    """A copy. Float64, which Metal lacks, becomes float32 unless it is asked for."""
    if array.dtype.name == "bfloat16":
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    return mx.array(array, mx.float64 if float64 and array.dtype == np.float64 else None)


def state_of(rule: refopt.Rule[Any], entry: Entry) -> refopt.State:
    """One parameter's state in the reference's form, as views."""
    blank = rule.blank_state(entry.member.shape)
    arrays: dict[str, Any] = {name: to_numpy(array) for name, array in entry.fields.items()}
    for name, moment in blank.moments().items():
        if name + TOP in arrays:
            arrays[name] = Blocks(arrays[name], arrays.pop(name + TOP))
        elif name not in arrays:  # an empty parameter stores nothing
            arrays[name] = moment.astype(np.float32)
    return replace(blank, step=entry.steps.item(), **arrays)


def fields_of(state: refopt.State, float64: bool = False) -> Fields:
    """The inverse of `state_of`, as copies."""
    arrays = {} if state.residual is None else {RESIDUAL: state.residual}
    for name, moment in state.moments().items():
        if isinstance(moment, Blocks):
            arrays |= {name: moment.codes, name + TOP: moment.top}
        else:
            arrays[name] = moment
    return {name: from_numpy(array, float64) for name, array in arrays.items()}
