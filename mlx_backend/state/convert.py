"""Between the store's states and the reference's."""

from dataclasses import replace
from typing import Any

import numpy as np

import refopt
from mlx_backend.kernels.dtypes import from_numpy, to_numpy
from mlx_backend.state.fields import RESIDUAL, TOP, Fields
from mlx_backend.state.store import ParameterState
from refopt.narrow import Blocks


def state_of(rule: refopt.Rule[Any], stored: ParameterState) -> refopt.State:
    """One parameter's state in the reference's form, as views."""
    blank = rule.blank_state(stored.info.shape)
    arrays: dict[str, Any] = {name: to_numpy(array) for name, array in stored.fields.items()}
    for name, moment in blank.moments().items():
        if name + TOP in arrays:
            arrays[name] = Blocks(arrays[name], arrays.pop(name + TOP))
        elif name not in arrays:  # an empty parameter stores nothing
            arrays[name] = moment.astype(np.float32)
    return replace(blank, step=stored.steps, **arrays)


def fields_of(state: refopt.State, float64: bool = False) -> Fields:
    """The inverse of `state_of`, as copies."""
    arrays = {} if state.residual is None else {RESIDUAL: state.residual}
    for name, moment in state.moments().items():
        if isinstance(moment, Blocks):
            arrays |= {name: moment.codes, name + TOP: moment.top}
        else:
            arrays[name] = moment
    return {name: from_numpy(array, float64) for name, array in arrays.items()}
