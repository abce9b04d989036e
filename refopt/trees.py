"""Nested dicts, lists and tuples of parameters, addressed by paths such as "layers.0.weight"."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

Tree = Any

BRANCHES = (dict, list, tuple)


def children(branch: Tree) -> Iterable[tuple[Any, Tree]]:
    """The keys and values of a dict, or the places and values of a list."""
    return branch.items() if isinstance(branch, dict) else enumerate(branch)


def flatten(tree: Tree) -> dict[str, Any]:
    """The leaves by path. None is no leaf."""
    return _collect(tree, "", {})


def _collect(node: Tree, path: str, leaves: dict[str, Any]) -> dict[str, Any]:
    if isinstance(node, BRANCHES):
        for key, child in children(node):
            _collect(child, child_path(path, key), leaves)
    elif node is not None:
        if path in leaves:
            raise ValueError(f"two parameters have the path {path!r}")
        leaves[path] = node
    return leaves


def with_leaves(tree: Tree, leaves: Mapping[str, Any], path: str = "") -> Tree:
    """A copy of the tree in which the leaves at these paths are replaced."""
    if isinstance(tree, dict):
        return {k: with_leaves(child, leaves, child_path(path, k)) for k, child in tree.items()}
    if isinstance(tree, list | tuple):
        copies = [with_leaves(child, leaves, child_path(path, i)) for i, child in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(copies)
    return leaves.get(path, tree)


def last_key(path: str) -> str:
    """The name that a leaf has in its own container."""
    return path.rpartition(".")[2]


def child_path(path: str, key: object) -> str:
    """The path of a child."""
    return f"{path}.{key}" if path else str(key)


def check_gradients_have_parameters(gradients: Iterable[str], parameters: Mapping) -> None:
    """Raise if a gradient's path leads to no parameter."""
    for path in gradients:
        if path not in parameters:
            raise ValueError(f"there is a gradient for {path!r}, but no such parameter")


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Put a parameter's path in front of the message of an error about it."""
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        error.args = (f"parameter {path!r}: {error}",)
        raise
