"""Walks over a tree of gradients. They run on every step, so they build no paths."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx

from refopt import RowGradient
from refopt.trees import BRANCHES, Tree


class GivenRows(NamedTuple):
    """A RowGradient among the leaves. Its number of rows is no part of a tree's signature."""

    indices: Any
    values: Any

    shape = dtype = None  # type: ignore[misc]


class Pairs:
    """The leaves of a tree of gradients and of its parameters, in order.

    Attributes:
        structure: Equal for trees of equal structure.
        gs: The gradients. A RowGradient comes as `GivenRows`.
        xs: The parameters. A missing one comes as None.
    """

    def __init__(self, gradients: Tree, parameters: Tree) -> None:
        self.gs: list[Any] = []
        self.xs: list[Any] = []
        self._owners: list[Tree] = []
        self._keys: list[Any] = []
        structure: list[Any] = []
        lists = structure, self.gs, self.xs, self._owners, self._keys
        _visit([(0, gradients)], [parameters], *lists)
        self.structure = tuple(structure)

    def signature(self) -> list[Any] | None:
        """The shapes and dtypes of all leaves, or None if one has none."""
        leaves = self.xs + self.gs
        try:
            return [leaf.shape for leaf in leaves] + [leaf.dtype for leaf in leaves]
        except AttributeError:
            return None

    def arrays(self) -> list[mx.array]:
        """All arrays in the leaves."""
        if RowGradient not in self.structure:
            return self.xs + self.gs
        parts = (g if isinstance(g, tuple) else [g] for g in self.gs)
        return self.xs + [a for part in parts for a in part if isinstance(a, mx.array)]

    def replace(self, position: int, x: mx.array) -> None:
        """Put an array in one parameter's place."""
        self._owners[position][self._keys[position]] = self.xs[position] = x

    def assigning(self, new: list[mx.array]) -> Callable[[], object]:
        """A call that puts these in the parameters' places, and runs no Python to do it."""
        return functools.partial(list, map(operator.setitem, self._owners, self._keys, new))

    def restoring(self) -> Callable[[], object]:
        """A call that puts the present parameters back wherever they have been replaced."""
        places = list(zip(self._owners, self._keys, self.xs, strict=True))
        return lambda: [
            operator.setitem(owner, key, x)
            for owner, key, x in places
            if x is not None and owner[key] is not x
        ]


# No closure: a recursive one is a cycle, which would keep the old arrays alive until Python's
# next collection, and so keep MLX from freeing or reusing them.
def _visit(
    children: Any,
    owner: Tree,
    structure: list[Any],
    gs: list[Any],
    xs: list[Any],
    owners: list[Tree],
    keys: list[Any],
) -> None:
    for key, g in children:
        structure.append(key)
        try:
            x = owner[key]
        except (LookupError, TypeError):
            x = None
        if type(g) is not mx.array:
            if isinstance(g, BRANCHES):
                structure.append(dict)
                # An array can be indexed too, but its rows are no parameters.
                branch = None if type(x) is mx.array else x
                items = g.items() if isinstance(g, dict) else enumerate(g)
                _visit(items, branch, structure, gs, xs, owners, keys)
                structure.append(...)
                continue
            structure.append(RowGradient if isinstance(g, RowGradient) else type(g))
            if g is None:
                raise TypeError(f"the gradient for {key!r} is None: leave it out of the tree")
            if isinstance(g, RowGradient):
                g = GivenRows(g.indices, g.values)
        gs.append(g)
        xs.append(x)
        owners.append(owner)
        keys.append(key)


def shaped_like(gradients: Tree, leaves: Iterator[mx.array]) -> Tree:
    """The tree of gradients with these leaves."""
    if isinstance(gradients, dict):
        tree = {}
        for key, g in gradients.items():
            tree[key] = next(leaves) if type(g) is mx.array else shaped_like(g, leaves)
        return tree
    if isinstance(gradients, BRANCHES):
        children = [shaped_like(g, leaves) for g in gradients]
        return getattr(gradients, "_make", type(gradients))(children)
    return next(leaves)


def locate(tree: Tree, path: str) -> tuple[Tree, Any]:
    """The container and the key of the leaf at this path, in which a key may itself have dots."""
    if place := next(_places(tree, path), None):
        return place
    raise ValueError(f"there is no parameter {path!r} in a dict or list")


def _places(tree: Tree, path: str) -> Iterator[tuple[Tree, Any]]:
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        if path == str(key):
            yield tree, key
        elif path.startswith(f"{key}.") and isinstance(tree[key], dict | list):
            yield from _places(tree[key], path.removeprefix(f"{key}."))
