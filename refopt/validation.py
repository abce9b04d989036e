"""Checks values against the annotations of a dataclass's fields."""

import dataclasses
import difflib
import math
import numbers
import types
import typing
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np


class Range(NamedTuple):
    """An interval that holds `high` never, and `low` unless it is `open`."""

    low: float
    high: float = math.inf
    open: bool = False

    def holds(self, value: float) -> bool:
        return self.low <= value < self.high and not (self.open and value == self.low)

    def __str__(self) -> str:
        return f"{'(' if self.open else '['}{self.low:g}, {self.high:g})"


NonNegative = Annotated[float, Range(0)]
Positive = Annotated[float, Range(0, open=True)]
DecayRate = Annotated[float, Range(0, 1)]
Count = Annotated[int, Range(0, 2**63)]
PositiveCount = Annotated[int, Range(1, 2**63)]


def conform(name: str, value: Any, annotation: Any) -> Any:
    """`value` in the plain form of `annotation`, or an error that says what `name` must be."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        value = conform(name, value, arguments[0])
        if isinstance(arguments[1], Range) and not arguments[1].holds(value):
            raise ValueError(f"{name} must lie in {arguments[1]}, got {value!r}")
        return value
    if origin in (typing.Union, types.UnionType):
        if value is None and type(None) in arguments:
            return None
        return conform(name, value, arguments[0])
    if origin is Literal:
        if not isinstance(value, str) or value not in arguments:
            raise ValueError(f"{name} must be one of {arguments}, got {value!r}")
        return value
    if origin is tuple:
        return _conform_tuple(name, value, arguments)
    if origin is dict and isinstance(value, dict):
        return {
            conform(f"a key of {name}", key, str): conform(f"{name}[{key!r}]", item, arguments[1])
            for key, item in value.items()
        }
    return _conform_single(name, value, origin or annotation)


def _conform_tuple(name: str, value: Any, members: tuple[Any, ...]) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list or tuple, got {value!r}")
    if members[-1] is ...:
        members = members[:1] * len(value)
    if len(value) != len(members):
        raise ValueError(f"{name} must have {len(members)} entries, got {len(value)}")
    return tuple(conform(f"{name}[{i}]", value[i], member) for i, member in enumerate(members))


def _conform_single(name: str, value: Any, kind: Any) -> Any:
    if kind in (float, int, bool) and getattr(value, "shape", None) == ():
        value = value.item()
    if kind is float and isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return float(value)
    if kind is np.ndarray and isinstance(value, np.generic):
        return np.asarray(value)
    if kind is np.ndarray and getattr(value, "stands_for_array", False):
        return value
    if kind is not Any and (not isinstance(value, kind) or (kind is int and type(value) is bool)):
        raise TypeError(f"{name} must be of type {kind.__name__}, got {value!r:.60}")
    return value


def conform_fields(instance: Any) -> None:
    """Check every field of a dataclass instance, and store it in plain form."""
    for field in dataclasses.fields(instance):
        name = f"{type(instance).__name__}: {field.name}"
        value = conform(name, getattr(instance, field.name), field.type)
        object.__setattr__(instance, field.name, value)


def choose(what: str, name: str, known: Iterable[str]) -> str:
    """The known name that `name` means, whatever its case; otherwise an error with a suggestion."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    if name.lower() in by_lowercase:
        return by_lowercase[name.lower()]
    close = difflib.get_close_matches(name.lower(), by_lowercase, n=2)
    hint = f" Did you mean {' or '.join(by_lowercase[c] for c in close)}?" if close else ""
    raise ValueError(f"unknown {what} {name!r}.{hint} Known: {', '.join(by_lowercase.values())}")
