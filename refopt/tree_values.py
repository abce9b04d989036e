"""Numbers that a rule works out from sums over the whole tree, as Prodigy does its step size.

Every parameter's state holds a copy of them, and an optimizer keeps the copies equal.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from refopt.arrays import Array, Kind, as_pairs
from refopt.registry import state_type
from refopt.rule import Rule
from refopt.state import State
from refopt.stepping import Totals, totals_of

S = TypeVar("S", bound=State)


def has_tree_values(rule: Rule[Any]) -> bool:
    """Whether the rule sums over the whole tree."""
    return bool(state_type(type(rule)).names_of(Kind.TREE_VALUE))


def check_settings(rules: Iterable[Rule[Any]]) -> None:
    """Raise if groups differ in a setting that their common numbers may be computed from."""
    free, first = {*Rule().settings(), "weight_decay"}, {}  # type: ignore[var-annotated]
    for rule in filter(has_tree_values, rules):
        settings = first.setdefault(type(rule), rule.settings())
        for name, value in rule.settings().items():
            if name not in free and value != settings[name]:
                raise ValueError(
                    f"{type(rule).__name__} works on all its parameters together, "
                    f"so its groups cannot differ in {name}"
                )


def as_among(others: Iterable[State], state: S) -> S:
    """The state with the TreeValues of the first of the others that is of its rule, if any."""
    if not state.names_of(Kind.TREE_VALUE):
        return state
    alike = next((other for other in others if type(other) is type(state)), state)
    return replace(state, **alike.tree_values())


def totals_by_rule(stepping: Iterable[tuple[Rule[Any], Array, Array, State]]) -> dict[type, Totals]:
    """The sums of each rule that has any, from the rule, x, g and state of each parameter."""
    totals: dict[type, Totals] = {}
    for rule, x, g, state in stepping:
        if state.tree_values():
            so_far = totals.setdefault(type(rule), {})
            own = totals_of(rule, as_pairs(x) if np.iscomplexobj(x) else np.asanyarray(x), g, state)
            so_far |= {name: so_far.get(name, 0) + share for name, share in own.items()}
    return totals
