"""Finds and replaces single numbers in the reference's `Optimizer`, which is frozen.

A group follows the optimizer in each setting that it does not have itself. `None` as a group
stands for the optimizer.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import refopt
from mlx_backend.engine.step import Switches
from mlx_backend.state.numbers import places, values_in
from refopt.rule import rule_named

CLIPPING = frozenset(refopt.Clipping.__dataclass_fields__)
# Stands for an array or a schedule that is at 0, where the number 0 would switch something off or
# be refused. As a float32 it is 0.
ZERO_FOR_NOW = sys.float_info.min


class Key(NamedTuple):
    """One number: of a group or of the optimizer itself, and in a pair the first or the second."""

    group: int | None
    name: str
    position: int = 0


RATE = Key(None, "learning_rate")


def entries_of(value: Any) -> tuple[Any, ...]:
    """The numbers of a pair, or the one number."""
    return value if isinstance(value, tuple) else (value,)


def _groups(settings: refopt.Optimizer) -> list[int | None]:
    return [None, *range(len(settings.groups))]


def kind_in(settings: refopt.Optimizer, group: int | None) -> type[refopt.Rule[Any]]:
    """The class of a group's rule."""
    named = None if group is None else settings.groups[group].rule
    return rule_named(named) if named else type(settings.rule)


def switches_in(settings: refopt.Optimizer) -> list[Switches]:
    """The switches of every group."""
    rules = [settings.rule, *(group.rule_beside(settings.rule) for group in settings.groups)]
    return [Switches.of(rule, settings.clipping) for rule in rules]


def sets_itself(settings: refopt.Optimizer, group: int | None, name: str) -> bool:
    """Whether a group has this setting of its own, and does not follow the optimizer's."""
    if group is None:
        return True
    own = settings.groups[group]
    if name in own.settings or name in ("lr_scale", "has_own_rate"):
        return True
    return bool(own.rule or own.like) and name not in CLIPPING and name != "learning_rate"


def followers(settings: refopt.Optimizer, key: Key) -> list[int | None]:
    """The groups whose vectors hold this number."""
    if key.group is not None:
        return [key.group]
    return [None, *(g for g in _groups(settings) if not sets_itself(settings, g, key.name))]


def numbers_in(settings: refopt.Optimizer) -> Iterator[tuple[Key, float]]:
    """Every number that is set, under the key of the one who sets it."""
    for group in _groups(settings):
        kind, values = values_in(settings, group)
        for name in places(kind).keys() - {"has_own_rate"}:
            if values[name] is not None and sets_itself(settings, group, name):
                for position, value in enumerate(entries_of(values[name])):
                    yield Key(group, name, position), value


def replaced(
    settings: refopt.Optimizer, group: int | None, name: str, value: Any
) -> refopt.Optimizer:
    """The settings with one changed. The reference raises if the result is not valid."""
    if group is None:
        part = "clipping" if name in CLIPPING else "rule"
        changed: Any = dataclasses.replace(getattr(settings, part), **{name: value})
        return dataclasses.replace(settings, **{part: changed})
    groups, old = list(settings.groups), settings.groups[group]
    own = {"lr_scale": old.lr_scale, **old.settings, name: value}
    groups[group] = refopt.Group(old.match, old.rule, like=old.like, **own)
    return dataclasses.replace(settings, groups=tuple(groups))


def with_number(settings: refopt.Optimizer, key: Key, number: float) -> refopt.Optimizer:
    """The settings with one number changed, if that is valid and changes no switch.

    A schedule can end at a value that the reference refuses, and that must not prevent saving.
    """
    old = values_in(settings, key.group)[1][key.name]
    for candidate in (number, ZERO_FOR_NOW) if number <= 0 else (number,):
        entries = [candidate if i == key.position else v for i, v in enumerate(entries_of(old))]
        with contextlib.suppress(ValueError):
            value = tuple(entries) if isinstance(old, tuple) else entries[0]
            changed = replaced(settings, key.group, key.name, value)
            if switches_in(changed) == switches_in(settings):
                return changed
    return settings
