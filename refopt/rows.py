"""Row-sparse steps: the rows that a gradient names take a step, and the others stand still."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, NoReturn, Self, TypeVar

import numpy as np

from refopt.arrays import Array, Shape, as_floats, as_pairs
from refopt.state import State

A = TypeVar("A")
S = TypeVar("S", bound=State)


@dataclass(frozen=True)
class RowGradient(Generic[A]):
    """The gradient of a table, given for some of its rows. Repeated rows are summed.

    Two of them can be added, and one can be multiplied or divided by a number, so `tree_map`
    accumulates and averages them as it does dense gradients.

    Attributes:
        indices: Row numbers, in an integer array of any shape.
        values: One gradient row per index, of shape `indices.shape + table.shape[1:]`.
    """

    indices: A
    values: A

    __array_ufunc__ = None  # or NumPy would take it for a single element

    def __add__(self, other: Any) -> Self:
        if isinstance(other, int) and other == 0:  # where `sum` starts
            return self
        if not isinstance(other, RowGradient):
            raise TypeError(
                f"a RowGradient can be added only to another one, not to {type(other).__name__}"
            )
        (indices, values), (more_indices, more_values) = _listed(self), _listed(other)
        if values.shape[1:] != more_values.shape[1:]:
            raise ValueError(
                f"rows of shape {values.shape[1:]} and {more_values.shape[1:]} cannot be added"
            )
        joined = values.__array_namespace__().concatenate
        return type(self)(joined([indices, more_indices]), joined([values, more_values]))

    def __mul__(self, factor: Any) -> Self:
        return replace(self, values=self.values * _one_number(factor))

    def __truediv__(self, divisor: Any) -> Self:
        return replace(self, values=self.values / _one_number(divisor))

    def __neg__(self) -> Self:
        return self * -1

    __radd__, __rmul__ = __add__, __mul__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a RowGradient is no array, and has no {name!r}: work on its `indices` and `values`, "
            "or use a dense gradient here"
        )


def _listed(gradient: RowGradient[Any]) -> tuple[Any, Any]:
    """The indices as a vector of int64, and a row for each. The arrays may be of any library."""
    indices, values = gradient.indices, gradient.values
    check_rows(None, indices.shape, values.shape, "int" in str(indices.dtype))
    rows = values.reshape(indices.size, *values.shape[indices.ndim :])
    return indices.reshape(-1).astype(indices.__array_namespace__().int64), rows


def _one_number(value: Any) -> Any:
    if not isinstance(value, numbers.Number) and getattr(value, "shape", None) != ():
        raise TypeError(f"a RowGradient can be scaled only by one number, got {value!r:.60}")
    return value


def check_rows(table: Shape | None, indices: Shape, values: Shape, integers: bool) -> None:
    """Raise unless indices and values of these shapes can address the table, or with None any."""
    if not integers:
        raise TypeError("a RowGradient's indices must be integers")
    row = values[len(indices) :] if table is None else table[1:]
    if table == () or values != indices + row:
        wanted = "any parameter" if table is None else f"a parameter of shape {table}"
        raise ValueError(
            f"a RowGradient with indices of shape {indices} and values of shape {values} "
            f"does not fit {wanted}"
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
    tables = state.arrays()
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
