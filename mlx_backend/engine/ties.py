"""Parameters that have several paths, because the module that holds them is used twice."""

import contextlib
import gc
import operator
from collections import defaultdict
from itertools import compress
from typing import Any

import mlx.core as mx
import mlx.nn

import refopt
from mlx_backend.engine.trees import locate
from refopt import trees
from refopt.groups import matches
from refopt.trees import BRANCHES, Tree, child_path, children

FROZEN_BY_PYTHON = 1000  # some versions start with a few hundred frozen objects


def shared_paths(parameters: Tree) -> list[list[str]]:
    """The paths of each parameter that has several, in the tree's order."""
    by_place: dict[tuple[int, Any], list[str]] = defaultdict(list)
    if isinstance(parameters, mlx.nn.Module):  # in any other tree, a leaf is only a value
        _collect(parameters, "", by_place)
    return [paths for paths in by_place.values() if len(paths) > 1]


def _collect(owner: Tree, path: str, by_place: dict[tuple[int, Any], list[str]]) -> None:
    if isinstance(owner, BRANCHES):
        for key, child in children(owner):
            if isinstance(child, mx.array):
                by_place[id(owner), key].append(child_path(path, key))
            else:
                _collect(child, child_path(path, key), by_place)


def live_modules() -> list[mlx.nn.Module]:
    """Every module of the process. A copy of a model's tree does not say whose arrays it has."""
    is_frozen = gc.get_freeze_count() > FROZEN_BY_PYTHON
    if is_frozen:
        gc.unfreeze()  # or `get_objects` would leave out all that `gc.freeze` has seen
    # Importing PyTorch makes hundreds of thousands of objects, so no Python runs for each.
    objects, kinds = gc.get_objects(), set(map(id, _with_subclasses(mlx.nn.Module)))
    modules = list(compress(objects, map(kinds.__contains__, map(id, map(type, objects)))))
    if is_frozen:
        gc.freeze()
    return modules


def _with_subclasses(kind: type) -> list[type]:
    direct: list[type] = kind.__subclasses__()
    return [kind, *(below for own in direct for below in _with_subclasses(own))]


def _shared_in_the_model(leaves: dict[str, Any]) -> list[list[str]]:
    """`shared_paths` of the module whose parameters these are, if there is one."""
    by_array = defaultdict(list)
    for path, x in leaves.items():
        by_array[id(x)].append(path)
    if not (repeated := [paths for paths in by_array.values() if len(paths) > 1]):
        return []
    path = repeated[0][0]
    for module in live_modules():
        with contextlib.suppress(ValueError):
            if operator.getitem(*locate(module, path)) is leaves[path]:
                return [paths for paths in shared_paths(module) if paths in repeated]
    return []


def holders_in(
    settings: refopt.Optimizer, parameters: Tree, known: dict[str, str]
) -> dict[str, str]:
    """For each path of a shared parameter, the path under which its state is held.

    That is the path that the earliest group names, or without one the last. A copy of a model's
    tree shares no module, so there the `known` ones last while their arrays are the same.
    """
    is_module = isinstance(parameters, mlx.nn.Module)
    shared = shared_paths(parameters)
    leaves = trees.flatten(parameters) if shared or not is_module else {}
    if not is_module:
        kept = {path: to for path, to in known.items() if leaves.get(path) is leaves.get(to)}
        if kept or not (shared := _shared_in_the_model(leaves)):
            return kept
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
