"""Walks over a tree of gradients. They run on every step, so they build no paths."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from refopt import RowGradient
from refopt.trees import Tree


def pair_up(gradients: Tree, parameters: Tree) -> tuple[tuple[Any, ...], list[Any], list[Any]]:
    """A key that is equal for trees of equal structure, and the two trees' leaves in order.

    A RowGradient comes as (indices, values). A missing parameter comes as None.
    """
    structure: list[Any] = []
    gs: list[Any] = []
    xs: list[Any] = []

    def visit(children: Any, owner: Tree) -> None:
        for key, g in children:
            structure.append(key)
            try:
                x = owner[key]
            except (LookupError, TypeError, ValueError):
                x = None
            if type(g) is mx.array:
                gs.append(g)
                xs.append(x)
            elif isinstance(g, dict | list | tuple):
                structure.append(dict)
                visit(g.items() if isinstance(g, dict) else enumerate(g), _branch(x))
                structure.append(...)
            else:
                structure.append(type(g))
                if g is not None:
                    gs.append((g.indices, g.values) if isinstance(g, RowGradient) else g)
                    xs.append(x)

    visit([(0, gradients)], [parameters])
    return tuple(structure), gs, xs


def _branch(node: Tree) -> Tree:
    # An array can be indexed too, but its rows are no parameters.
    return None if type(node) is mx.array else node


def shaped_like(gradients: Tree, parameters: Tree, leaves: Iterator[mx.array]) -> Tree:
    """The tree of gradients with these leaves. Where a gradient is None, the parameter stays."""
    if isinstance(gradients, dict):
        return {
            key: next(leaves)
            if type(g) is mx.array
            else shaped_like(g, _at(parameters, key), leaves)
            for key, g in gradients.items()
        }
    if isinstance(gradients, list | tuple):
        children = [shaped_like(g, _at(parameters, i), leaves) for i, g in enumerate(gradients)]
        return getattr(gradients, "_make", type(gradients))(children)
    return parameters if gradients is None else next(leaves)


def _at(owner: Tree, key: Any) -> Tree:
    try:
        return owner[key]
    except (LookupError, TypeError):
        return None


def locate(tree: Tree, path: str) -> tuple[Tree, Any]:
    """The container and the key of the leaf at this path, in which a key may itself have dots."""
    if isinstance(tree, dict) and path in tree:
        return tree, path
    head = path.partition(".")[0]
    for key in [int(head)] if isinstance(tree, list) else [head] if head in tree else tree:
        if path == str(key):
            return tree, key
        if path.startswith(f"{key}.") and isinstance(tree[key], dict | list):
            return locate(tree[key], path.removeprefix(f"{key}."))
    raise ValueError(f"there is no parameter {path!r} in a dict or list")
