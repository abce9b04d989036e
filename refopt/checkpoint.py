"""A whole training run as one record, the same for the reference and the backend."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

from refopt import trees
from refopt.arrays import Array, as_pairs
from refopt.optimizer import Optimizer, OptimizerState
from refopt.records.extras import wrapped
from refopt.records.items import Recordable
from refopt.rule import Rule
from refopt.trees import Tree, naming
from refopt.validation import Count


@dataclass(frozen=True)
class Slot(Recordable):
    """The shape, dtype and group number of a parameter that has state.

    `cohort` and `sparse` let the backend pack it as before, and so sum in the same order.
    """

    shape: tuple[Count, ...]
    dtype: Literal["float64", "float32", "bfloat16", "float16"]
    group: Count | None = None
    cohort: Count | None = None
    sparse: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.shape) > 32:
            raise ValueError("a parameter has at most 32 axes")


@dataclass(frozen=True, eq=False)
class Checkpoint(Recordable):
    """Everything that a run needs in order to go on, except code.

    Attributes:
        optimizer: Rule, dialect, hyperparameters, groups and clipping.
        state: Counters, and each parameter's state by path.
        slots: What each of those states belongs to.
        parameters: The model's arrays by path, if they were saved.
        scheduled: Whether the rate came from a schedule, which the reader must supply again.
        random_keys: MLX's random state, as two uint32 for each rank, if a model was saved.
        extra: The values that the user gave to `save`.
        own_state: The entries that the user put into the optimizer's `state`.
    """

    optimizer: Optimizer
    state: OptimizerState
    slots: dict[str, Slot]
    parameters: dict[str, Array] | None = None
    scheduled: bool = False
    random_keys: Array | None = None
    extra: dict[Any, Any] = field(default_factory=dict)
    own_state: dict[Any, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        keys = self.random_keys
        if keys is not None and (keys.shape[1:] != (2,) or getattr(keys, "dtype", 0) != np.uint32):
            raise ValueError("the random keys must be uint32 of shape (ranks, 2)")
        if self.slots.keys() != self.state.parameters.keys():
            raise ValueError("the slots and the states have different paths")
        rule_for = rule_finder(self.optimizer)
        for path, slot in self.slots.items():
            with naming(path):
                if slot.group is not None and slot.group >= len(self.optimizer.groups):
                    raise ValueError(f"there is no group {slot.group}")
                rule = rule_for(path, slot.group)
                rule.check_parameter(slot.shape, slot.dtype)
                rule.check_state(slot.shape, self.state.parameters[path])

    def check_again(self) -> None:
        """Its dicts can be changed, although it is frozen."""
        self.__post_init__()

    def recorded_fields(self) -> dict[str, Any]:
        """The fields, with the user's values in a form that keeps their types."""
        own = {"extra": wrapped(self.extra, "extra"), "own_state": wrapped(self.own_state, "state")}
        return super().recorded_fields() | own

    @classmethod
    def of(cls, optimizer: Optimizer, parameters: Tree, state: OptimizerState) -> Self:
        """The checkpoint of a run of the reference."""
        leaves: dict[str, Any] = trees.flatten(parameters)
        groups = {path: optimizer.group_of(path, x) for path, x in leaves.items()}
        reals = {p: leaves[p] for p in state.parameters}
        reals |= {p: as_pairs(x) for p, x in reals.items() if x.dtype.kind == "c"}
        slots = {p: Slot(x.shape, x.dtype.name, groups[p]) for p, x in reals.items()}
        return cls(optimizer.without_code(groups), state, slots, leaves, bool(optimizer.schedule))


def rule_finder(optimizer: Optimizer) -> Callable[[str, int | None], Rule[Any]]:
    """The rule for a path and a group. Unlike `rule_for`, it builds each group's rule only once."""
    find = functools.cache(lambda path, group: optimizer.rule_for(path, group)[0])
    return find if optimizer.goes_by_path else lambda _, group: find("", group)
