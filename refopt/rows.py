"""Row-sparse steps: the rows that a gradient names take a step, and the others stand still."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from refopt.arrays import Array, Shape, as_floats, as_pairs
from refopt.state import State

A = TypeVar("A")
S = TypeVar("S", bound=State)


@dataclass(frozen=True)
class RowGradient(Generic[A]):
    """The gradient of a table, given for some of its rows. Repeated rows are summed.

    Attributes:
        indices: Row numbers, in an integer array of any shape.
        values: One gradient row per index, of shape `indices.shape + table.shape[1:]`.
    """

    indices: A
    values: A


def check_rows(table: Shape, indices: Shape, values: Shape, integers: bool) -> None:
    """Raise unless indices and values of these shapes can address the table."""
    if not integers:
        raise TypeError("a RowGradient's indices must be integers")
    if not table or values != indices + table[1:]:
        raise ValueError(
            f"a RowGradient with indices of shape {indices} and values of shape {values} "
            f"does not fit a parameter of shape {table}"
        )


def summed(gradient: RowGradient[Any], table: Shape) -> RowGradient[Array]:
    """The same gradient in float64, with each row named once."""
    indices, values = np.asarray(gradient.indices), as_floats("the gradient", gradient.values)
    check_rows(table, indices.shape, values.shape, indices.dtype.kind in "iu")
    outside = indices[(indices < 0) | (indices >= table[0])]
    if outside.size:
        raise IndexError(f"row {outside[0]} is out of range for a table of {table[0]} rows")
    rows, position = np.unique(indices.ravel(), return_inverse=True)
    total = np.zeros_like(values, np.float64, shape=(rows.size, *table[1:]))
    np.add.at(total, position, values.reshape(indices.size, *table[1:]))
    return RowGradient(rows, total)


def gradient_as_pairs(g: Any) -> Any:
    """The gradient of a complex parameter, dense or not, as pairs of reals."""
    return replace(g, values=as_pairs(g.values)) if isinstance(g, RowGradient) else as_pairs(g)


def step_rows(
    step: Callable[[Array, Array, S], tuple[Array, S]],
    x: Array,
    gradient: RowGradient[Any],
    state: S,
) -> tuple[Array, S]:
    """Apply a dense `step` to the named rows. The step count belongs to the whole table."""
    gradient = summed(gradient, x.shape)
    rows = gradient.indices
    tables = state.moments()
    if state.residual is not None:
        tables["residual"] = state.residual

    def with_rows(table: Array, new_rows: Array) -> Any:
        table = table.astype(new_rows.dtype)
        table[rows] = new_rows
        return table

    state_of_rows = replace(state, **{name: table[rows] for name, table in tables.items()})
    new_x, new = step(x[rows], gradient.values, state_of_rows)
    tables = {name: with_rows(table, getattr(new, name)) for name, table in tables.items()}
    return with_rows(x, new_x), replace(new, **tables)
