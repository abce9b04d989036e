"""Finds and replaces single numbers in the reference's `Optimizer`, which is frozen.

A group follows the optimizer in each setting that it does not have itself. `None` as a group
stands for the optimizer.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import refopt
from mlx_backend.contract.numbers import places, values_in
from mlx_backend.contract.switches import Switches
from mlx_backend.contract.update import update_of
from refopt.groups import OF_THE_RUN
from refopt.registry import rule_named

CLIPPING = frozenset(refopt.Clipping.__dataclass_fields__)
# Stands for a number that is at 0 for now, where 0 itself would switch something off or be
# refused. As a float32 it is 0.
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
    return bool(own.rule or own.like) and name not in (*CLIPPING, *OF_THE_RUN, "learning_rate")


def followers(settings: refopt.Optimizer, key: Key) -> list[int | None]:
    """The groups whose vectors hold this number."""
    if key.group is not None:
        return [key.group]
    return [None, *(g for g in _groups(settings) if not sets_itself(settings, g, key.name))]


def numbers_in(settings: refopt.Optimizer) -> Iterator[tuple[Key, float]]:
    """Every number that is set, under the key of the one who sets it."""
    for group in _groups(settings):
        kind, values = values_in(settings, group)
        for name in places(kind).keys() - {"has_own_rate", "unscaling"}:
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
    """The settings with one number changed, if that is valid.

    A schedule can end at a value that the reference refuses, and that must not prevent saving.
    """
    old = values_in(settings, key.group)[1][key.name]
    for candidate in (number, ZERO_FOR_NOW) if number <= 0 else (number,):
        entries = [candidate if i == key.position else v for i, v in enumerate(entries_of(old))]
        with contextlib.suppress(ValueError):
            value = tuple(entries) if isinstance(old, tuple) else entries[0]
            return replaced(settings, key.group, key.name, value)
    return settings


def is_switch(settings: refopt.Optimizer, key: Key) -> bool:
    """Whether this number leaves work out, and maybe state, for as long as it has only been 0."""
    return key.name in update_of(kind_in(settings, key.group)).SWITCHES


def switched_on(settings: refopt.Optimizer, keys: Iterable[Key]) -> refopt.Optimizer:
    """The settings with ZERO_FOR_NOW for each of these numbers that is a switch and is 0."""
    for key in keys:
        if is_switch(settings, key) and not values_in(settings, key.group)[1][key.name]:
            owner = key.group if sets_itself(settings, key.group, key.name) else None
            settings = replaced(settings, owner, key.name, ZERO_FOR_NOW)
    return settings


def keeping_velocity(settings: refopt.Optimizer, groups: Iterable[int | None]) -> refopt.Optimizer:
    """The settings under which these groups have a velocity, even if their momentum is 0."""
    return switched_on(settings, (Key(group, "momentum") for group in groups))


def with_plain_zeros(settings: refopt.Optimizer) -> refopt.Optimizer:
    """The settings as a user or the reference should see them: with 0 for ZERO_FOR_NOW."""
    for key, value in list(numbers_in(settings)):
        if value == ZERO_FOR_NOW:
            settings = with_number(settings, key, 0.0)
    return settings
