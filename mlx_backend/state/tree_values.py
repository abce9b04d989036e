"""The numbers that a rule shares over the whole tree. They are among the state's own entries."""

from typing import Any

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.contract.numbers import tree_value_names
from mlx_backend.state.store import StateStore
from refopt.arrays import Array

TREE_VALUES = "tree_values"


def summing_rules(settings: refopt.Optimizer) -> dict[type, tuple[refopt.Rule[Any], int | None]]:
    """For each class of rule that has such numbers, the first such rule and its group."""
    found: dict[type, tuple[refopt.Rule[Any], int | None]] = {}
    groups = {None: settings.rule} | {
        number: group.rule_beside(settings.rule) for number, group in enumerate(settings.groups)
    }
    for group, rule in groups.items():
        if tree_value_names(type(rule)):
            found.setdefault(type(rule), (rule, group))
    return found


def first_values(settings: refopt.Optimizer) -> dict[str, Array]:
    """The numbers before the first step."""
    values: dict[str, Array] = {}
    for rule, _ in summing_rules(settings).values():
        own = rule.blank_state((2, 2)).tree_values()
        if twice := own.keys() & values.keys():
            raise ValueError(f"two rules of this optimizer have a TreeValue named {twice.pop()}")
        values |= own
    return values


def read(store: StateStore) -> dict[str, mx.array]:
    """The numbers by name. Those that the state lacks are at their start."""
    first, held = first_values(store.settings), store.state.get("own", {}).get(TREE_VALUES, {})
    values = {name: mx.array(float(value)) for name, value in first.items()}
    for name, value in held.items() if first else ():
        if name not in first or np.prod(getattr(value, "shape", ())) != 1:
            raise refopt.RecordError(
                f"state[{TREE_VALUES!r}] holds one number for each of {list(first)}, "
                f"but it has {name!r} = {value!r:.60}"
            )
        array = value if isinstance(value, mx.array) else mx.array(value)
        values[name] = array.astype(mx.float32).reshape(())
    return values


def ensure(store: StateStore) -> dict[str, mx.array]:
    """`read`, after which the state has all of them."""
    if values := read(store):
        write(store, values)
    return values


def write(store: StateStore, values: dict[str, mx.array]) -> None:
    """Replace the numbers."""
    store.keep_own(store.state.get("own", {}) | {TREE_VALUES: values})


def among(states: list[refopt.State]) -> dict[str, mx.array]:
    """The numbers that these states of the reference have copies of."""
    values: dict[str, Any] = {}
    for state in states:
        for name, value in state.tree_values().items():
            if not np.array_equal(values.setdefault(name, value), value, equal_nan=True):
                raise refopt.RecordError(
                    f"the parameters' states differ in {name}, which they share"
                )
    return {name: mx.array(float(value)) for name, value in values.items()}
