"""State to and from PyTorch's `state_dict`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from glob import escape
from typing import Any

from refopt.checkpoint import Checkpoint
from refopt.groups import Group
from refopt.interop import torch_moments, torch_settings
from refopt.interop.torch_order import paths_in_order
from refopt.interop.torch_parameters import check_distinct, is_names
from refopt.optimizer import Optimizer, OptimizerState
from refopt.records.items import RecordError
from refopt.rule import Rule
from refopt.rules.adam import Adam
from refopt.rules.adamw import AdamW


def from_torch(
    state_dict: Mapping[str, Any], kind: type[Rule[Any]], paths: Any = None
) -> Checkpoint:
    """A checkpoint, without parameters, from the `state_dict()` of a PyTorch optimizer.

    Raises RecordError for whatever has no counterpart, does not fit or is ambiguous.

    Args:
        kind: The rule that it ran, such as `refopt.AdamW`.
        paths: The model, as a Module of PyTorch or MLX or as its arrays by name. Or the names
            alone: in the optimizer's order, in the model's, or as one list for each parameter
            group. An optimizer built from `named_parameters()` has its own.
    """
    sections, entries = _sections_and_entries(state_dict)
    dtypes = torch_moments.dtypes_in(entries.values())
    rules = [torch_settings.rule_of(kind, section, dtypes) for section in sections]
    shapes = {number: torch_moments.shape_of(number, entry) for number, entry in entries.items()}
    layout = [[shapes.get(number) for number in section["params"]] for section in sections]
    names = [name for section in sections for name in section.get("param_names", [])]
    in_order = iter(paths_in_order(paths, layout, names, _like_trainers(rules)))
    main = rules[0] if rules[0].learning_rate else max(rules, key=lambda r: r.learning_rate)
    groups, slots, states = [], {}, {}
    for section, rule in zip(sections, rules, strict=True):
        path_of = {number: next(in_order) for number in section["params"]}
        if rule != main:
            groups.append(_group_beside(main, rule, list(path_of.values())))
        for number, path in path_of.items():
            if found := torch_moments.read(path, rule, entries.get(number, {})):
                slot, states[path] = found
                slots[path] = replace(slot, group=None if rule == main else len(groups) - 1)
    step = max((state.step for state in states.values()), default=0)
    return Checkpoint(Optimizer(main, groups=tuple(groups)), OptimizerState(step, states), slots)


def _sections_and_entries(state_dict: Any) -> tuple[list[Any], dict[Any, dict[str, Any]]]:
    keys = list(state_dict) if isinstance(state_dict, Mapping) else state_dict
    if not isinstance(state_dict, Mapping) or set(keys) != {"state", "param_groups"}:
        raise RecordError(f"a state_dict has the keys 'state' and 'param_groups', not {keys!r:.80}")
    sections = state_dict["param_groups"]
    if not sections or not all("params" in section for section in sections):
        raise RecordError("the state_dict needs param_groups, each with its 'params'")
    numbers = [number for section in sections for number in section["params"]]
    if len(set(numbers)) < len(numbers):
        raise RecordError("the param_groups list one parameter twice")
    if strays := state_dict["state"].keys() - set(numbers):
        raise RecordError(f"the state of parameter {strays.pop()!r:.60} belongs to no group")
    return sections, {
        number: {name: value for name, value in entry.items() if value is not None}
        for number, entry in state_dict["state"].items()
    }


def _like_trainers(rules: Sequence[Any]) -> bool:
    decays = hasattr(rules[0], "weight_decay")
    return len(rules) == 2 and decays and replace(rules[0], weight_decay=0) == rules[1]


def _group_beside(main: Rule[Any], rule: Rule[Any], paths: list[str]) -> Group:
    own = {name: value for name, value in rule.settings().items() if value != getattr(main, name)}
    lr_scale = own.pop("learning_rate") / main.learning_rate if "learning_rate" in own else 1
    return Group([escape(path) for path in paths], lr_scale=lr_scale, **own)


def to_torch(checkpoint: Checkpoint, paths: Any) -> dict:
    """What the `load_state_dict` of a PyTorch optimizer takes.

    Raises RecordError for a rule or a setting that PyTorch's class would not follow.

    Args:
        paths: That optimizer's parameters in order: one list, or one list per parameter group.
            A mapping from names to tensors can stand for a list. Shapes are then checked, and
            complex tensors get complex moments.
    """
    if checkpoint.optimizer.clipping.measures:
        warnings.warn(
            "this run clips or skips gradients, which in PyTorch is the training loop's job",
            stacklevel=2,
        )
    sections = _sections_of(paths)
    tensors = {path: tensor for section in sections for path, tensor in section.items()}
    if left_out := checkpoint.slots.keys() - tensors.keys():
        raise RecordError(f"paths leaves out {min(left_out)!r}, which has state")
    number = {path: i for i, path in enumerate(tensors)}
    rules = [_rule_of_section(checkpoint, list(section)) for section in sections]
    kind = _one_kind(checkpoint.optimizer.rule, rules)
    groups = [
        torch_settings.group_of(kind, rule) | {"params": [number[path] for path in section]}
        for section, rule in zip(sections, rules, strict=True)
    ]
    states, saved = {}, checkpoint.parameters or {}
    for path, slot in checkpoint.slots.items():
        x = saved.get(path) if tensors[path] is None else tensors[path]
        if entry := torch_moments.written(path, kind, slot, checkpoint.state.parameters[path], x):
            states[number[path]] = entry
    return {"state": dict(sorted(states.items())), "param_groups": groups}


def _sections_of(paths: Any) -> list[dict[str, Any]]:
    """For each parameter group, its paths, with their tensors if those are given."""
    sections = [paths] if isinstance(paths, Mapping) or is_names(paths) else paths
    if not isinstance(sections, list | tuple) or not all(
        isinstance(section, Mapping) or is_names(section) for section in sections
    ):
        raise RecordError(f"paths must be a list of names or one for each group: {paths!r:.60}")
    check_distinct(path for section in sections for path in section)
    return [dict(s) if isinstance(s, Mapping) else dict.fromkeys(s) for s in sections]


def _rule_of_section(checkpoint: Checkpoint, paths: list[str]) -> Rule[Any]:
    optimizer, slots = checkpoint.optimizer, checkpoint.slots
    groups = {p: slots[p].group if p in slots else optimizer.group_of(p, None) for p in paths}
    if slots.keys() & groups.keys():
        # A record does not say whether a predicate would have picked a parameter without state.
        groups = {p: group for p, group in groups.items() if p in slots or group is not None}
    found = {_rule_with_rate(optimizer, path, group) for path, group in groups.items()}
    if len(found) > 1:
        raise RecordError("parameters with different settings need their own list of paths")
    return found.pop() if found else optimizer.rule


def _rule_with_rate(optimizer: Optimizer, path: str, group: int | None) -> Rule[Any]:
    rule, lr_scale = optimizer.rule_for(path, group)
    rate = optimizer.rate_in(group, optimizer.rule.learning_rate)
    return replace(rule, learning_rate=rate * lr_scale)


def _one_kind(main: Rule[Any], rules: list[Rule[Any]]) -> type[Rule[Any]]:
    kinds = {type(rule) for rule in rules}
    if kinds == {Adam, AdamW}:
        return AdamW if type(main) is AdamW else Adam
    if len(kinds) > 1:
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise RecordError(f"a PyTorch optimizer runs one rule, but this run has {names}")
    return kinds.pop()
