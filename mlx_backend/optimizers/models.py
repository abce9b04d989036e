"""The arrays of a model: which of them a checkpoint holds, and where loaded ones go."""

import gc
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import mlx.nn as nn

from mlx_backend.engine.ties import live_modules
from refopt import trees
from refopt.trees import BRANCHES, Tree, child_path, children


class Place(NamedTuple):
    """The container that holds an array, and its key there."""

    owner: Any
    key: Any

    @property
    def identity(self) -> tuple[int, Any]:
        """Equal for the same place, whatever it holds."""
        return id(self.owner), self.key


def parameters_of(model: Tree) -> Tree:
    """The parameters of a Module. Any other tree is returned as it is."""
    return model.parameters() if isinstance(model, nn.Module) else model


def changed_by_training(tree: Tree, path: str = "") -> set[str]:
    """The paths of all but the frozen parameters. Running statistics count as not frozen."""
    if isinstance(tree, nn.Module):
        return set(trees.flatten({path: tree.filter_and_map(_changes_in_training)}))
    if not isinstance(tree, BRANCHES):
        return {path}
    return {p for key, v in children(tree) for p in changed_by_training(v, child_path(path, key))}


def _changes_in_training(module: nn.Module, key: str, value: Any) -> bool:
    is_statistic = key in ("running_mean", "running_var")
    return is_statistic or module.trainable_parameter_filter(module, key, value)


def places_of(model: Tree, paths: Container[str]) -> dict[str, list[Place]]:
    """Where to put the arrays for these paths.

    A tree such as `model.trainable_parameters()` is a copy that shares the model's arrays. Filling
    only the copy would leave the model untrained, so the model's places are included.
    """
    if not isinstance(model, BRANCHES):
        raise TypeError(f"expected a Module, a dict or a list, got {type(model).__name__}")
    own = {path: place for path, place in _places(parameters_of(model), model, "") if path in paths}
    for path, place in own.items():
        if isinstance(place.owner, tuple):
            raise ValueError(f"parameter {path!r} is in a tuple, which cannot be changed")
    if isinstance(model, nn.Module):
        return {path: [place] for path, place in own.items()}
    try:
        return _with_places_in_modules(own)
    except ValueError:
        gc.collect()  # a module that is no longer in use may have been in the way
    return _with_places_in_modules(own)


def _places(parameters: Tree, owner: Tree, path: str) -> Iterator[tuple[str, Place]]:
    for key, child in children(parameters):
        if isinstance(child, BRANCHES):
            yield from _places(child, owner[key], child_path(path, key))
        elif child is not None:
            yield child_path(path, key), Place(owner, key)


def _with_places_in_modules(own: dict[str, Place]) -> dict[str, list[Place]]:
    paths_of = defaultdict(list)
    for path, (owner, key) in own.items():
        paths_of[id(owner[key])].append(path)
    places = {path: [place] for path, place in own.items()}
    for array, held in _held_by_modules(paths_of).items():
        loose = [path for path in paths_of[array] if own[path].identity not in held]
        if loose and len(held) > 1:
            raise ValueError(
                f"modules hold the array of {loose[0]!r} in {len(held)} places, so it is not "
                "clear which to load. Pass the Module itself"
            )
        for path in loose:
            places[path] += held.values()
    return places


def _held_by_modules(arrays: Container[int]) -> dict[int, dict[Any, Place]]:
    """For the ids of arrays, the places in which live modules hold them."""
    held: dict[int, dict[Any, Place]] = defaultdict(dict)
    pending: list[Any] = live_modules()
    seen = set(map(id, pending))
    while pending:
        for key, child in children(owner := pending.pop()):
            if id(child) in arrays:
                held[id(child)][id(owner), key] = Place(owner, key)
            elif isinstance(child, (dict, list)) and id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
    return held
