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

FLOAT32_TINY = 2.0**-126  # the smallest normal float32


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
        if state_dtype is None and dtype == np.float64:
            return moment.astype(np.float64)
        is_first = state.moment_orders()[name] == 1
        if not is_first:  # were it to vanish before the first moment, their ratio would be huge
            moment = np.where((moment > 0) & (moment < FLOAT32_TINY), FLOAT32_TINY, moment)
        if state_dtype is None or state_dtype == "float32":
            return moment.astype(np.float32)
        random = narrow.random_bits(moment.shape, state.step, name)
        if state_dtype == "bfloat16":
            return narrow.round_stochastically(moment, dtype_named(state_dtype), random)
        return narrow.Blocks.encode(moment, is_first, random)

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
