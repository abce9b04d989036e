"""Row-sparse gradients, with shapes that do not depend on the values of the indices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_backend.engine.ties import shared_paths
from mlx_backend.engine.trees import locate
from mlx_backend.kernels.dtypes import widened
from refopt import RowGradient, trees
from refopt.trees import Tree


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


def with_rows(table: mx.array, indices: mx.array, rows: mx.array) -> mx.array:
    """The table with these rows replaced. MLX does it in place if nothing else holds the table."""
    new = table.astype(table.dtype)  # a handle of its own, which the assignment rebinds
    new[indices] = rows.reshape(len(indices), *table.shape[1:])
    return new


def value_and_row_grad(
    model: Tree, path: str, loss: Callable[..., Any]
) -> Callable[..., tuple[Any, Tree]]:
    """Like `nn.value_and_grad`, with a RowGradient for the table at `path`.

    The result takes `(indices, *args)` and calls `loss(table[indices], *args)`. Meanwhile the
    table is absent from the model, since any other use of it would get no gradient.
    """

    def value_and_gradients(indices: mx.array, *args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        others = model.trainable_parameters()
        if path not in trees.flatten(others):
            raise ValueError(f"the model has no trainable parameter {path!r}")
        owner, key = locate(model, path)
        table = owner[key]
        for name in next((paths for paths in shared_paths(model) if path in paths), [path]):
            locate(others, name)[0][key] = {}

        def of_rows(variables: tuple[mx.array, Tree]) -> Any:
            model.update(variables[1], strict=False)
            return loss(variables[0], *args, **kwargs)

        # The lookup must not read outside the table. The step reports the indices as given.
        rows = table[mx.clip(indices, 0, len(table) - 1)]
        owner[key] = {}
        try:
            value, (row_values, gradients) = mx.value_and_grad(of_rows)((rows, others))
        finally:
            owner[key] = table
        locate(gradients, path)[0][key] = RowGradient(indices, row_values)
        return value, gradients

    return value_and_gradients
