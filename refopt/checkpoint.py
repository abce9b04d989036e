"""A whole training run as one record, the same for the reference and the backend."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from refopt import trees
from refopt.arrays import Array
from refopt.optimizer import Optimizer, OptimizerState
from refopt.records.items import Recordable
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
    """

    optimizer: Optimizer
    state: OptimizerState
    slots: dict[str, Slot]
    parameters: dict[str, Array] | None = None
    scheduled: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.slots.keys() != self.state.parameters.keys():
            raise ValueError("the slots and the states have different paths")
        for path, slot in self.slots.items():
            with naming(path):
                if slot.group is not None and slot.group >= len(self.optimizer.groups):
                    raise ValueError(f"there is no group {slot.group}")
                rule = self.optimizer.rule_for(path, slot.group)[0]
                rule.check_parameter(slot.shape, slot.dtype)
                rule.check_state(slot.shape, self.state.parameters[path])

    @classmethod
    def of(cls, optimizer: Optimizer, parameters: Tree, state: OptimizerState) -> Self:
        """The checkpoint of a run of the reference."""
        leaves: dict[str, Any] = trees.flatten(parameters)
        groups = {path: optimizer.group_of(path, x) for path, x in leaves.items()}
        slots = {
            p: Slot(leaves[p].shape, leaves[p].dtype.name, groups[p]) for p in state.parameters
        }
        return cls(optimizer.without_code(groups), state, slots, leaves, bool(optimizer.schedule))
