"""Lists the parameters of a model of PyTorch or MLX, without importing either."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from refopt import trees
from refopt.arrays import Shape
from refopt.records.items import RecordError


class Parameter(NamedTuple):
    """What is known of one parameter. A repeat is the same array as an earlier one."""

    path: str
    shape: Shape | None = None
    is_frozen: bool = False
    is_repeat: bool = False
    in_layer_norm: bool = False


def parameters_of(model: Any) -> list[Parameter]:
    """The parameters of a Module, a tree of arrays, pairs of a name and an array, or names."""
    if hasattr(model, "named_parameters"):
        return _described(dict(model.named_parameters(remove_duplicate=False)), _norms_in(model))
    if hasattr(model, "trainable_parameters"):
        trainable = trees.flatten(model.trainable_parameters())
        everything = _described(trees.flatten(model.parameters()), _norms_in(model))
        return [p._replace(is_frozen=p.path not in trainable) for p in everything]
    if isinstance(model, Mapping):
        return _described(_leaves(dict(model)))
    if isinstance(model, str | set | frozenset) or not isinstance(model, Iterable):
        raise RecordError(f"paths must be a model or its names in order, not {model!r:.60}")
    items = list(model)
    if is_names(items):
        check_distinct(items)
        return [Parameter(path) for path in items]
    if all(isinstance(item, tuple) and len(item) == 2 and is_names(item[:1]) for item in items):
        check_distinct(path for path, _ in items)
        return _described(dict(items))
    return _described(_leaves(items))


def is_names(value: Any) -> bool:
    """Whether this is a list or tuple of text."""
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def check_distinct(paths: Iterable[str]) -> None:
    """Raise if a path occurs twice."""
    if twice := [path for path, count in Counter(paths).items() if count > 1]:
        raise RecordError(f"two parameters have the path {twice[0]!r}")


def _leaves(tree: trees.Tree) -> dict[str, Any]:
    try:
        return trees.flatten(tree)
    except ValueError as error:
        raise RecordError(str(error)) from None


def _norms_in(module: Any) -> tuple[str, ...]:
    """How the paths in its LayerNorms begin."""
    return tuple(
        f"{path}."
        for path, part in module.named_modules()
        if any(kind.__name__ == "LayerNorm" for kind in type(part).__mro__)
    )


def _described(arrays: Mapping[str, Any], norms: tuple[str, ...] = ()) -> list[Parameter]:
    parameters, seen = [], set()
    for path, x in arrays.items():
        if not hasattr(x, "shape"):
            raise RecordError(f"parameter {path!r} is no array: {x!r:.60}")
        is_frozen = not getattr(x, "requires_grad", True)
        parameters.append(
            Parameter(path, tuple(x.shape), is_frozen, id(x) in seen, path.startswith(norms))
        )
        seen.add(id(x))
    return parameters
