"""Between the float64 in which rules compute and the dtypes in which their results are kept.

A parameter comes back in its own dtype. Moments are float64 beside a float64 parameter and
float32 beside any other, unless the rule's `state_dtype` asks for less. That applies only to
moments of the parameter's shape, and never to other kinds of arrays. A 16-bit parameter also
keeps a residual, so that it follows a float32 master copy, unless its rounding is stochastic.
"""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from refopt import narrow
from refopt.arrays import Array, Shape, dtype_named
from refopt.state import State

S = TypeVar("S", bound=State)

FLOAT32_TINY = 2.0**-126  # the smallest normal float32


def decode(moment: Array | narrow.Blocks) -> Array:
    """A stored moment in float64."""
    values = moment.decode() if isinstance(moment, narrow.Blocks) else moment
    return values.astype(np.float64)


def narrowable(state: State, shape: Shape) -> list[str]:
    """The names of the arrays to which `state_dtype` applies, beside a parameter of this shape."""
    orders = state.moment_orders()
    return [name for name, a in state.arrays().items() if name in orders and a.shape == shape]


def widen(x: Array, state: S) -> tuple[Array, S]:
    """The parameter and its state in float64."""
    if state.residual is not None and x.itemsize == 2:
        x = narrow.join(x, state.residual)
    moments: dict[str, Any] = {name: decode(m) for name, m in state.arrays().items()}
    return x.astype(np.float64), replace(state, residual=None, **moments)


def store(
    x: Array, state: S, dtype: np.dtype, state_dtype: str | None, rounding: str
) -> tuple[Array, S]:
    """The float64 results of a step as they are kept beside a parameter of `dtype`."""

    narrowed = narrowable(state, np.shape(x))

    def stored(name: str, moment: Array) -> Any:
        wanted = state_dtype if name in narrowed else None
        if wanted is None and dtype == np.float64:
            return moment.astype(np.float64)
        is_first = state.moment_orders().get(name) != 2
        if not is_first:  # were it to vanish before the first moment, their ratio would be huge
            moment = np.where((moment > 0) & (moment < FLOAT32_TINY), FLOAT32_TINY, moment)
        if wanted is None or wanted == "float32":
            return moment.astype(np.float32)
        random = narrow.random_bits(moment.shape, state.step, name)
        if wanted == "bfloat16":
            return narrow.round_stochastically(moment, dtype_named(wanted), random)
        return narrow.Blocks.encode(moment, is_first, random)

    x, residual = np.asanyarray(x), None
    if dtype.itemsize > 2:
        x = x.astype(dtype)
    elif rounding == "stochastic":
        random = narrow.random_bits(x.shape, state.step, "parameter")
        x = narrow.round_stochastically(x, dtype, random)
    else:
        x, residual = narrow.split(x, dtype)
    moments = {name: stored(name, moment) for name, moment in state.arrays().items()}
    return x, replace(state, residual=residual, **moments)
