"""Row-sparse gradients, with shapes that do not depend on the values of the indices."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_backend.kernels.dtypes import to_numpy, widened

LONGEST_TABLE = 2**31 - 1  # MLX has no longer axis
WORTH_WRITING = 1 << 15  # elements; MLX scatters fewer sooner than a table is claimed


class Rows(NamedTuple):
    """A RowGradient whose indices rise and are in range, each with the whole sum for its row.

    The places that repeated indices leave free repeat the last row, which is then computed more
    than once, with the same result each time.
    """

    indices: mx.array
    values: mx.array
    rank: mx.array  # each index's place among the distinct ones
    counted: mx.array  # `values`, with zeros in place of the repeats
    outside: mx.array  # how many of the given indices were out of range
    usable: mx.array  # whether any was in range


def summed(indices: mx.array, values: mx.array, length: int) -> Rows:
    """Sum repeated rows. An index out of range becomes a repeat of a valid one, adding zero."""
    values = widened(values).reshape(indices.size, *values.shape[indices.ndim :])
    indices = indices.reshape(-1).astype(mx.int64)
    valid = (indices >= 0) & (indices < length)
    indices = mx.where(valid, indices, 0).astype(mx.int32)
    indices = mx.where(valid, indices, indices.max())
    values = mx.where(mx.expand_dims(valid, tuple(range(1, values.ndim))), values, 0)
    order = mx.argsort(indices)
    indices = indices[order]
    starts_run = mx.concatenate([mx.array([False]), indices[1:] != indices[:-1]])
    run = mx.cumsum(starts_run.astype(mx.int32))
    places = min(len(indices), length)
    totals = mx.zeros((places, *values.shape[1:]), values.dtype).at[run].add(values[order])
    rank = mx.minimum(mx.arange(places), run[-1])
    distinct = mx.zeros(places, mx.int32).at[run].maximum(indices)
    return Rows(distinct[rank], totals[rank], rank, totals, (~valid).sum(), valid.any())


def refuse_outside(rows: Rows, given: mx.array, length: int) -> None:
    """Raise if one of the given indices was out of range. It reads a value from the device."""
    if rows.outside.item():
        indices: Any = given.flatten().tolist()
        row = next(index for index in indices if not 0 <= index < length)
        raise IndexError(f"row {row} is out of range for a table of {length} rows")


@contextlib.contextmanager
def explaining_lost_rows(has_rows: bool) -> Iterator[None]:
    """`mx.compile` takes a RowGradient that is returned for a constant, whose arrays are empty."""
    try:
        yield
    except RuntimeError as error:
        if has_rows and "without a primitive" in str(error):
            error.add_note(
                "A compiled function cannot return a RowGradient. Take the step inside it, or "
                "return the gradient's indices and values."
            )
        raise


def with_rows(table: mx.array, indices: mx.array, rows: mx.array) -> mx.array:
    """The table with these rows replaced. MLX does it in place if nothing else holds the table."""
    new = table.astype(table.dtype)  # a handle of its own, which the assignment rebinds
    new[indices] = rows.reshape(len(indices), *table.shape[1:])
    return new


def writing_rows(table: mx.array, indices: mx.array, rows: mx.array) -> Callable[[], object]:
    """A call that overwrites rows of a table in a CPU's memory, which nothing else may share.

    NumPy copies whole rows, where MLX's scatter on a CPU goes element by element.
    """
    new = to_numpy(rows).reshape(len(indices), *table.shape[1:])
    return functools.partial(operator.setitem, to_numpy(table), to_numpy(indices), new)
