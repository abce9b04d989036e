"""State to and from PyTorch's `state_dict` and the `state` of `mlx.optimizers`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from glob import escape
from typing import Any

import numpy as np

from refopt import storage, torch_moments, torch_settings, trees
from refopt.arrays import Array, Shape
from refopt.checkpoint import Checkpoint, Slot
from refopt.groups import Group
from refopt.optimizer import Optimizer, OptimizerState
from refopt.records.items import RecordError
from refopt.rule import Rule
from refopt.rules.adam import Adam
from refopt.rules.adamw import AdamW
from refopt.state import State
from refopt.torch_order import paths_in_order
from refopt.torch_parameters import check_distinct, is_names

# Their names for ours, where the two differ.
MLX_MOMENTS = {"exp_avg": "m", "acc_delta": "u", "variance": "exp_avg_sq"}
MLX_MOMENTS |= dict.fromkeys(["velocity", "square_avg", "sum", "exp_avg_sq", "exp_inf"], "v")
MLX_MOMENTS |= {"row_var": "exp_avg_sq_row", "col_var": "exp_avg_sq_col"}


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
    return len(rules) == 2 and replace(rules[0], weight_decay=0) == rules[1]


def _group_beside(main: Rule[Any], rule: Rule[Any], paths: list[str]) -> Group:
    own = {name: value for name, value in rule.settings().items() if value != getattr(main, name)}
    lr_scale = own.pop("learning_rate") / main.learning_rate if "learning_rate" in own else 1
    return Group([escape(path) for path in paths], lr_scale=lr_scale, **own)


def to_torch(checkpoint: Checkpoint, paths: Any, *, without_clipping: bool = False) -> dict:
    """What the `load_state_dict` of a PyTorch optimizer takes.

    Raises RecordError for a rule or a setting that PyTorch's class would not follow.

    Args:
        paths: That optimizer's parameters in order: one list, or one list per parameter group.
            A mapping from names to tensors can stand for a list. Shapes are then checked, and
            complex tensors get complex moments.
        without_clipping: Convert a run that clips or skips, which your loop must then do itself.
    """
    if checkpoint.optimizer.clipping.measures and not without_clipping:
        raise RecordError(
            "PyTorch's optimizers neither clip nor skip gradients. "
            "Do that in the training loop, and pass without_clipping=True"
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


def from_mlx(state: Mapping[str, Any], optimizer: Optimizer) -> Checkpoint:
    """A checkpoint from the `state` of an MLX optimizer, with its arrays as NumPy's.

    That state holds no hyperparameter but the rate, so `optimizer` supplies them.
    """
    leaves = trees.flatten(state)
    if "step" not in leaves:
        raise RecordError("this is no optimizer's state: it has no step")
    step, rate = int(leaves.pop("step")), leaves.pop("learning_rate", optimizer.rule.learning_rate)
    by_path: dict[str, dict[str, Array]] = {}
    for key, moment in leaves.items():
        path, _, name = key.rpartition(".")
        by_path.setdefault(path, {})[name] = moment
    slots, states = {}, {}
    for path, moments in by_path.items():
        shape = next(iter(moments.values())).shape
        if "exp_avg_sq_row" in moments:
            shape = moments["exp_avg_sq_row"].shape + moments["exp_avg_sq_col"].shape[-1:]
        group = optimizer.group_of(path, np.broadcast_to(np.float32(0), shape))
        rule = optimizer.rule_for(path, group)[0]
        # Its SGD keeps a velocity even without momentum.
        moments = moments if rule.blank_state(shape).moments() else {}
        states[path] = _renamed(path, rule, shape, step, moments, _mlx_names(rule))
        slots[path] = Slot(shape, "float32", group)
    optimizer = replace(optimizer, rule=replace(optimizer.rule, learning_rate=float(rate)))
    return Checkpoint(optimizer, OptimizerState(step, states), slots)


def to_mlx(checkpoint: Checkpoint) -> dict[str, Array]:
    """The `state` of the MLX optimizer of the same name, flattened, with NumPy arrays."""
    rate = checkpoint.optimizer.rule.learning_rate
    flat = {"step": np.array(checkpoint.state.step, np.uint64), "learning_rate": np.float32(rate)}
    for path, state in checkpoint.state.parameters.items():
        names = _mlx_names(checkpoint.optimizer.rule_for(path, checkpoint.slots[path].group)[0])
        theirs = {names.get(k, k): storage.decode(m) for k, m in state.moments().items()}
        if len(theirs) < len(state.moments()) or theirs.keys() & {"grad_avg", "max_exp_avg_sq"}:
            raise RecordError(f"mlx.optimizers has no place for all of {list(state.moments())}")
        for name, moment in theirs.items():
            axis = {"exp_avg_sq_row": -1, "exp_avg_sq_col": -2}.get(name, ())
            flat[f"{path}.{name}"] = moment.squeeze(axis).astype(np.float32)
    return {path: np.asarray(array) for path, array in flat.items()}


def _mlx_names(rule: Rule[Any]) -> dict[str, str]:
    return MLX_MOMENTS | ({"exp_avg": "exp_avg"} if type(rule).__name__ == "Adafactor" else {})


def _renamed(
    path: str, rule: Rule[Any], shape: Shape, step: int, theirs: dict, names: dict[str, str]
) -> State:
    blank = rule.blank_state(shape)
    needed = {names.get(name, name): name for name in blank.moments()}
    if needed.keys() != theirs.keys() or len(needed) < len(blank.moments()):
        raise RecordError(
            f"parameter {path!r} has the state {sorted(theirs)}, "
            f"but this {type(rule).__name__} needs {sorted(blank.moments())}"
        )
    moments = {ours: theirs[k].reshape(getattr(blank, ours).shape) for k, ours in needed.items()}
    return replace(blank, step=step, **moments)
