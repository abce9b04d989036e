"""Parameters that have several paths, because the module that holds them is used twice."""

from collections import defaultdict
from typing import Any

import mlx.core as mx
import mlx.nn

import refopt
from refopt import trees
from refopt.groups import matches
from refopt.trees import Tree, child_path


def shared_paths(parameters: Tree) -> list[list[str]]:
    """The paths of each parameter that has several, in the tree's order."""
    by_place: dict[tuple[int, Any], list[str]] = defaultdict(list)
    if isinstance(parameters, mlx.nn.Module):  # in any other tree, a leaf is only a value
        _collect(parameters, "", by_place)
    return [paths for paths in by_place.values() if len(paths) > 1]


def _collect(owner: Tree, path: str, by_place: dict[tuple[int, Any], list[str]]) -> None:
    if isinstance(owner, dict | list | tuple):
        for key, child in owner.items() if isinstance(owner, dict) else enumerate(owner):
            if isinstance(child, mx.array):
                by_place[id(owner), key].append(child_path(path, key))
            else:
                _collect(child, child_path(path, key), by_place)


def holders_in(
    settings: refopt.Optimizer, parameters: Tree, known: dict[str, str]
) -> dict[str, str]:
    """For each path of a shared parameter, the path under which its state is held.

    That is the path that the earliest group names, or without one the last. A copy of a model's
    tree shares no module, so there the `known` ones last while their arrays are the same.
    """
    shared = shared_paths(parameters)
    leaves = trees.flatten(parameters) if shared or known else {}
    if not isinstance(parameters, mlx.nn.Module):
        return {path: to for path, to in known.items() if leaves.get(path) is leaves.get(to)}
    holders: dict[str, str] = {}

    def ranks(path: str) -> tuple[int, int]:
        group, patterns = settings.group_of(path, leaves[path]), dict(settings.manifolds)
        manifold = next((i for i, p in enumerate(patterns) if matches(path, p)), len(patterns))
        return len(settings.groups) if group is None else group, manifold

    for paths in shared:
        holder = min(reversed(paths), key=ranks)
        if ranks(holder)[1] > min(ranks(path)[1] for path in paths):
            raise ValueError(f"{paths} are one parameter: name it {holder!r} for its manifold too")
        holders |= dict.fromkeys(paths, holder)
    return holders
