"""Finds the names of the parameters that a PyTorch optimizer only numbers.

Within a group, parameters are taken to be in the model's order. What has to be found is the group
that each one is in. The evidence is the shapes of the moments, and an answer counts only if no
other fits.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from refopt.arrays import Shape
from refopt.interop.torch_parameters import Parameter, check_distinct, is_names, parameters_of
from refopt.records.items import RecordError

T = TypeVar("T")
# For each group, the shape that each member's moments have, or None if it has none.
Layout = Sequence[Sequence[Shape | None]]

# Hugging Face's Trainer decays nothing with such a name, nor anything in a LayerNorm of any name.
NEVER_DECAYED = re.compile(r"bias|(layer|rms)norm|(^|[._])norm(\.|$)", re.IGNORECASE)
# Where no shapes are given, biases and the weights of norms are taken for vectors.
VECTOR = re.compile(r"(^|\.)bias$|(norm|(^|[._])ln)(_?\d+|_f)?\.weight$", re.IGNORECASE)
SAY_WHICH = "Give one list of paths for each parameter group"


def paths_in_order(
    given: Any, layout: Layout, own_names: Sequence[str], like_trainer: bool
) -> list[str]:
    """The path of each of an optimizer's parameters, one group after another.

    Args:
        given: The `paths` of `from_torch`.
        own_names: The optimizer's `param_names`, if it has any.
        like_trainer: Whether it has two groups, which differ only in that the second never decays.
    """
    shapes = _joined(layout)
    if isinstance(given, list | tuple) and given and all(map(is_names, given)):
        if (sizes := list(map(len, given))) != (needed := list(map(len, layout))):
            raise RecordError(f"the groups have {needed} parameters, but the lists {sizes} paths")
        ordered = parameters_of(_joined(given))
    else:
        model = parameters_of([] if given is None else given) or parameters_of(own_names)
        named = _by_own_names(model, own_names, len(shapes))
        ordered = named or _arranged(_optimized(model, len(shapes)), layout, like_trainer)
    if problem := _misfit(ordered, shapes):
        raise RecordError(problem)
    return [parameter.path for parameter in ordered]


def _by_own_names(model: list[Parameter], names: Sequence[str], count: int) -> list[Parameter]:
    """Empty if the optimizer has no names, or a plain list gives its parameters new ones."""
    if names and len(names) != count:
        raise RecordError(f"the state_dict has {count} parameters, but {len(names)} param_names")
    by_path = {parameter.path: parameter for parameter in model}
    if lacking := [name for name in names if name not in by_path]:
        if not _has_shapes(model) and len(model) == count:
            return []
        raise RecordError(f"the state_dict has a parameter {lacking[0]!r} that the model lacks")
    check_distinct(names)
    return [by_path[name] for name in names]


def _optimized(model: list[Parameter], count: int) -> list[Parameter]:
    """The parameters that the optimizer has. One that was given `parameters()` has frozen ones."""
    once = [parameter for parameter in model if not parameter.is_repeat]
    trainable = [parameter for parameter in once if not parameter.is_frozen]
    for chosen in (trainable, once, model):
        if len(chosen) == count:
            return chosen
    others = f" and {len(model) - len(trainable)} frozen or tied ones" * (trainable != model)
    raise RecordError(f"the state_dict has {count} parameters, but {len(trainable)} paths{others}")


def _arranged(model: list[Parameter], layout: Layout, like_trainer: bool) -> list[Parameter]:
    if sum(map(bool, layout)) < 2:
        return model
    problem = _misfit(model, _joined(layout))
    orders = _trainer_orders(model, *layout) if like_trainer else []
    if not problem and not _has_shapes(model) and (not orders or _is_trainers(model, *layout)):
        return model
    if orders and not problem and model not in orders:
        orders.append(model)
    if len(orders) > 1:
        one, other = next((a.path, b.path) for a, b in zip(*orders[:2], strict=True) if a != b)
        hint = "" if _has_shapes(model) else ", or the model itself"
        raise RecordError(
            f"the order is ambiguous: {one!r} and {other!r} fit the same place. {SAY_WHICH}{hint}"
        )
    if ordered := orders[0] if orders else _by_shapes(model, layout):
        return ordered
    if not problem:
        raise RecordError(f"the order is ambiguous: shapes do not tell the groups. {SAY_WHICH}")
    tried = "neither the given order nor the Trainer's fits" if like_trainer else "no order fits"
    raise RecordError(f"{tried}. As given, {problem}. {SAY_WHICH}")


def _trainer_orders(
    model: list[Parameter], decayed: Sequence[Shape | None], spared: Sequence[Shape | None]
) -> list[list[Parameter]]:
    """Up to two ways in which the Trainer can have dealt the parameters to its two groups."""
    # By the number dealt to the second group, up to two numbers whose bits say which ones.
    deals = {0: [0]}
    for position, parameter in enumerate(model):
        before, deals = deals, {}
        for second, ways in before.items():
            first = position - second
            if first < len(decayed) and _may_decay(parameter, decayed[first]):
                deals[second] = (deals.get(second, []) + ways)[:2]
            if second < len(spared) and _may_be_spared(parameter, spared[second]):
                marked = [way | 1 << position for way in ways]
                deals[second + 1] = (deals.get(second + 1, []) + marked)[:2]
    return [
        [p for group in (0, 1) for i, p in enumerate(model) if way >> i & 1 == group]
        for way in deals.get(len(spared), [])
    ]


def _is_trainers(
    order: list[Parameter], decayed: Sequence[Shape | None], spared: Sequence[Shape | None]
) -> bool:
    rest = order[len(decayed) :]
    return all(map(_may_decay, order, decayed)) and all(map(_may_be_spared, rest, spared))


def _may_decay(parameter: Parameter, moments: Shape | None) -> bool:
    return _fits(parameter, moments) and not _is_spared(parameter)


def _may_be_spared(parameter: Parameter, moments: Shape | None) -> bool:
    shape = parameter.shape or moments or (1,)
    may_be_layer_norm = parameter.path.endswith(".weight") and len(shape) == 1
    return _fits(parameter, moments) and (_is_spared(parameter) or may_be_layer_norm)


def _is_spared(parameter: Parameter) -> bool:
    return parameter.in_layer_norm or bool(NEVER_DECAYED.search(parameter.path))


def _by_shapes(model: list[Parameter], layout: Layout) -> list[Parameter]:
    """The order if each shape occurs in one group only, as with matrices apart from vectors."""
    shapes = _joined(layout)
    ordered = [p for group in map(set, layout) for p in model if p.shape in group]
    return ordered if None not in shapes and [p.shape for p in ordered] == shapes else []


def _fits(parameter: Parameter, moments: Shape | None) -> bool:
    if moments is None:
        return True
    if parameter.shape is not None:
        return moments == parameter.shape
    return sum(length > 1 for length in moments) < 2 or not VECTOR.search(parameter.path)


def _misfit(order: list[Parameter], shapes: Sequence[Shape | None]) -> str | None:
    for parameter, moments in zip(order, shapes, strict=True):
        if not _fits(parameter, moments):
            known = parameter.shape is not None
            own = f"has shape {parameter.shape}" if known else "is a vector by its name"
            return f"parameter {parameter.path!r} {own}, but its moments have shape {moments}"
    return None


def _has_shapes(model: list[Parameter]) -> bool:
    return any(parameter.shape is not None for parameter in model)


def _joined(groups: Iterable[Iterable[T]]) -> list[T]:
    return list(itertools.chain.from_iterable(groups))
