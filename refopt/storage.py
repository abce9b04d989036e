"""Between the float64 in which rules compute and the dtypes in which their results are kept.

A parameter comes back in its own dtype. Moments are float64 beside a float64 parameter and
float32 beside any other, unless the rule's `state_dtype` asks for less. A 16-bit parameter also
keeps a residual, so that it follows a float32 master copy, unless its rounding is stochastic.
"""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from refopt import narrow
from refopt.arrays import Array, dtype_named
from refopt.state import State

S = TypeVar("S", bound=State)


def decode(moment: Array | narrow.Blocks) -> Array:
    """A stored moment in float64."""
    values = moment.decode() if isinstance(moment, narrow.Blocks) else moment
    return values.astype(np.float64)


def widen(x: Array, state: S) -> tuple[Array, S]:
    """The parameter and its state in float64."""
    if state.residual is not None and x.itemsize == 2:
        x = narrow.join(x, state.residual)
    moments: dict[str, Any] = {name: decode(m) for name, m in state.moments().items()}
    return x.astype(np.float64), replace(state, residual=None, **moments)


def store(
    x: Array, state: S, dtype: np.dtype, state_dtype: str | None, rounding: str
) -> tuple[Array, S]:
    """The float64 results of a step as they are kept beside a parameter of `dtype`."""

    def stored(name: str, moment: Array) -> Any:
        if state_dtype is None:
            return moment.astype(np.float64 if dtype == np.float64 else np.float32)
        if state_dtype == "float32":
            return moment.astype(np.float32)
        random = narrow.random_bits(moment.shape, state.step, name)
        if state_dtype == "bfloat16":
            return narrow.round_stochastically(moment, dtype_named(state_dtype), random)
        return narrow.Blocks.encode(moment, state.moment_orders()[name] == 1, random)

    x, residual = np.asanyarray(x), None
    if dtype.itemsize > 2:
        x = x.astype(dtype)
    elif rounding == "stochastic":
        random = narrow.random_bits(x.shape, state.step, "parameter")
        x = narrow.round_stochastically(x, dtype, random)
    else:
        x, residual = narrow.split(x, dtype)
    moments = {name: stored(name, moment) for name, moment in state.moments().items()}
    return x, replace(state, residual=residual, **moments)
