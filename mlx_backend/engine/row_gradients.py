"""Differentiates a loss with respect to some rows of a model's tables."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import mlx.core as mx

from mlx_backend.engine.ties import shared_paths
from mlx_backend.engine.trees import locate
from refopt import RowGradient, trees
from refopt.trees import Tree


class AbsentTable(dict[str, Any]):
    """Stands in for a table while the loss runs. To a module it is a branch without parameters."""

    def __init__(self, path: str) -> None:
        self._message = (
            f"the loss uses the table {path!r} itself, which would get no gradient from that. "
            "Use the rows that the loss is given, or take a dense gradient"
        )

    def __getitem__(self, key: Any) -> NoReturn:
        raise TypeError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name if name.startswith("_") else self._message)


def value_and_row_grad(
    model: Tree, path: str | Sequence[str], loss: Callable[..., Any]
) -> Callable[..., tuple[Any, Tree]]:
    """Like `nn.value_and_grad`, with a RowGradient for the table at `path`.

    The result takes `(indices, *args)` and calls `loss(table[indices], *args)`. Meanwhile the
    table is absent from the model, since any other use of it would get no gradient.

    With a list of paths, `indices` is a list with an array for each, and the loss gets a list of
    rows. A table that is named more than once gets one RowGradient with all of those rows, under
    the path that names it first. The other paths of a shared table get one without rows.
    """
    if isinstance(path, str):
        of_one = value_and_row_grad(model, [path], lambda rows, /, *a, **k: loss(*rows, *a, **k))
        return lambda indices, *args, **kwargs: of_one([indices], *args, **kwargs)
    if not isinstance(path, list | tuple) or not path or not all(isinstance(p, str) for p in path):
        raise TypeError(f"expected a table's path or a list of paths, got {path!r:.60}")
    paths = list(path)

    def value_and_gradients(
        indices: Sequence[mx.array], *args: Any, **kwargs: Any
    ) -> tuple[Any, Tree]:
        others = model.trainable_parameters()
        tables = trees.flatten(others)
        _check_lookups(tables, paths, indices)
        rows = [_rows_of(tables[path], own) for path, own in zip(paths, indices, strict=True)]
        first_names = _first_names(model, paths)
        for name in first_names:
            operator.setitem(*locate(others, name), {})

        def of_rows(variables: tuple[list[mx.array], Tree]) -> Any:
            model.update(variables[1], strict=False)
            return loss(variables[0], *args, **kwargs)

        places = {path: locate(model, path) for path in paths}
        try:
            for path, (owner, key) in places.items():
                owner[key] = AbsentTable(path)
            variables = rows, trees.with_leaves(others, {})  # a copy, since MLX writes into it
            value, (row_values, gradients) = mx.value_and_grad(of_rows)(variables)
        finally:
            model.update(others, strict=False)
            for path, (owner, key) in places.items():
                owner[key] = tables[path]
        parts: dict[str, list[RowGradient[mx.array]]] = {name: [] for name in first_names}
        for path, own, values in zip(paths, indices, row_values, strict=True):
            parts[first_names[path]].append(RowGradient(own, values))
        for name, of_table in parts.items():
            operator.setitem(
                *locate(gradients, name), sum(of_table) or _no_rows(tables[first_names[name]])
            )
        return value, gradients

    return value_and_gradients


def _check_lookups(tables: dict[str, mx.array], paths: list[str], indices: Any) -> None:
    if not isinstance(indices, list | tuple) or len(indices) != len(paths):
        found = len(indices) if isinstance(indices, list | tuple) else type(indices).__name__
        raise ValueError(
            f"expected a list with an array of indices for each of {paths}, got {found}"
        )
    for path, own in zip(paths, indices, strict=True):
        if path not in tables:
            raise ValueError(f"the model has no trainable parameter {path!r}")
        if tables[path].shape[:1] in ((), (0,)):
            raise ValueError(f"parameter {path!r} has no rows: its shape is {tables[path].shape}")
        if not isinstance(own, mx.array) or not mx.issubdtype(own.dtype, mx.integer):
            raise TypeError(f"the indices for {path!r} must be an mx.array of integers")


def _rows_of(table: mx.array, indices: mx.array) -> mx.array:
    """The lookup must not read outside the table. The step reports the indices as given."""
    return table[mx.clip(indices.astype(mx.int64), 0, len(table) - 1)]


def _no_rows(table: mx.array) -> RowGradient[mx.array]:
    return RowGradient(mx.zeros(0, mx.int32), mx.zeros((0, *table.shape[1:]), table.dtype))


def _first_names(model: Tree, paths: list[str]) -> dict[str, str]:
    """For every path that leads to one of these tables, the first of `paths` that does."""
    aliases = {path: shared for shared in shared_paths(model) for path in shared}
    return {name: path for path in reversed(paths) for name in aliases.get(path, [path])}
