"""State to and from PyTorch's `state_dict` and the `state` of `mlx.optimizers`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from glob import escape
from typing import Any

import numpy as np

from refopt import storage, trees
from refopt.arrays import Array, Shape
from refopt.checkpoint import Checkpoint, Slot
from refopt.groups import Group
from refopt.optimizer import Optimizer, OptimizerState
from refopt.records.items import RecordError
from refopt.rule import Rule
from refopt.state import State

# Their names for ours, where the two differ.
TORCH_MOMENTS = {"velocity": "momentum_buffer"}
TORCH_SETTINGS = {"learning_rate": "lr", "decoupled_decay": "decoupled_weight_decay"}
TORCH_SETTINGS |= {"decay_rate": "beta2_decay", "clip_threshold": "d"}
MLX_MOMENTS = {"exp_avg": "m", "acc_delta": "u", "variance": "exp_avg_sq"}
MLX_MOMENTS |= dict.fromkeys(["velocity", "square_avg", "sum", "exp_avg_sq", "exp_inf"], "v")
MLX_MOMENTS |= {"row_var": "exp_avg_sq_row", "col_var": "exp_avg_sq_col"}


def torch_arguments(rule: Rule[Any]) -> dict[str, Any]:
    """The rule's settings under PyTorch's names. A class there takes only some of them."""
    return {TORCH_SETTINGS.get(name, name): value for name, value in rule.settings().items()}


def from_torch(
    state_dict: Mapping[str, Any], kind: type[Rule[Any]], paths: Sequence[str] | None = None
) -> Checkpoint:
    """A checkpoint, without parameters, from the `state_dict()` of a PyTorch optimizer.

    Args:
        kind: The rule that it ran, such as `refopt.AdamW`.
        paths: Its parameters' paths, in order. One built from `named_parameters()` has its own.
    """
    sections = state_dict["param_groups"]
    paths = paths or [path for section in sections for path in section.get("param_names", [])]
    numbers = [number for section in sections for number in section["params"]]
    if len(paths) != len(numbers):
        raise RecordError(f"the state_dict has {len(numbers)} parameters, but {len(paths)} paths")
    path_of = dict(zip(numbers, paths, strict=True))
    rules = [_rule_from_torch(kind, section) for section in sections]
    main = rules[0] if rules[0].learning_rate else max(rules, key=lambda r: r.learning_rate)
    groups, slots, states = [], {}, {}
    for section, rule in zip(sections, rules, strict=True):
        if rule != main:
            own = {k: v for k, v in rule.settings().items() if v != getattr(main, k)}
            lr_scale = (
                own.pop("learning_rate") / main.learning_rate if "learning_rate" in own else 1
            )
            patterns = [escape(path_of[number]) for number in section["params"]]
            groups.append(Group(patterns, lr_scale=lr_scale, **own))
        for number in section["params"]:
            theirs = {k: v for k, v in state_dict["state"].get(number, {}).items() if v is not None}
            # Its SGD counts nothing, but a buffer shows that the first step is over.
            step = int(theirs.pop("step", 1))
            if moments := {name: _from_tensor(tensor) for name, tensor in theirs.items()}:
                path, shape = path_of[number], np.broadcast_shapes(*map(np.shape, moments.values()))
                states[path] = _renamed(path, rule, shape, step, moments, TORCH_MOMENTS)
                dtype: Any = next(iter(moments.values())).dtype.name
                slots[path] = Slot(shape, dtype, None if rule == main else len(groups) - 1)
    step = max((state.step for state in states.values()), default=0)
    return Checkpoint(Optimizer(main, groups=tuple(groups)), OptimizerState(step, states), slots)


def to_torch(checkpoint: Checkpoint, paths: Sequence[str] | Sequence[Sequence[str]]) -> dict:
    """What the `load_state_dict` of a PyTorch optimizer takes.

    Args:
        paths: That optimizer's parameters in order: one list, or one list per parameter group.
    """
    import torch

    sections: Any = [paths] if not paths or isinstance(paths[0], str) else paths
    number = {path: i for i, path in enumerate(path for section in sections for path in section)}
    if left_out := checkpoint.slots.keys() - number.keys():
        raise RecordError(f"paths leaves out {min(left_out)!r}, which has state")
    groups, states = [], {}
    for section in sections:
        known = [path for path in section if path in checkpoint.slots]
        found = {_rule_with_rate(checkpoint, path) for path in known}
        if len(found) > 1:
            raise RecordError("parameters with different settings need their own list of paths")
        rule = found.pop() if found else checkpoint.optimizer.rule
        fixed = {"maximize": False, "foreach": None, "params": [number[path] for path in section]}
        groups.append(torch_arguments(rule) | fixed)
        for path in known:
            if (state := checkpoint.state.parameters[path]).step:
                named = {
                    TORCH_MOMENTS.get(k, k): storage.decode(m) for k, m in state.moments().items()
                }
                tensors = {name: torch.tensor(moment) for name, moment in named.items()}
                states[number[path]] = tensors | {"step": torch.tensor(float(state.step))}
    return {"state": states, "param_groups": groups}


def _rule_with_rate(checkpoint: Checkpoint, path: str) -> Rule[Any]:
    optimizer, group = checkpoint.optimizer, checkpoint.slots[path].group
    rule, lr_scale = optimizer.rule_for(path, group)
    rate = optimizer.rate_in(group, optimizer.rule.learning_rate)
    return replace(rule, learning_rate=rate * lr_scale)


def _rule_from_torch(kind: type[Rule[Any]], section: Mapping[str, Any]) -> Rule[Any]:
    if section.get("maximize"):
        raise RecordError("maximize=True has no counterpart: negate the loss instead")
    theirs = {name: section.get(TORCH_SETTINGS.get(name, name)) for name in kind().settings()}
    settings = {name: value for name, value in theirs.items() if value is not None}
    if isinstance(eps := settings.get("eps"), tuple | list) and eps[0] is None:
        settings["eps"] = (kind.DIALECTS["torch"]["eps"][0], eps[1])
    return replace(kind.like("torch", **settings), dialect=None)


def _from_tensor(tensor: Any) -> Array:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.element_size() == 2 else tensor).numpy().copy()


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
