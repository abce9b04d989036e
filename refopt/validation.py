"""Checks values against the annotations of a dataclass's fields."""

import dataclasses
import difflib
import functools
import math
import numbers
import types
import typing
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np


class Range(NamedTuple):
    """An interval that holds `low` unless it is `open`, and `high` only if it is `closed`."""

    low: float
    high: float = math.inf
    open: bool = False
    closed: bool = False

    def holds(self, value: float) -> bool:
        ends = {self.low: not self.open, self.high: self.closed}
        return ends.get(value, self.low < value < self.high)

    def __str__(self) -> str:
        left, right = "(" if self.open else "[", "]" if self.closed else ")"
        return f"{left}{self.low:g}, {self.high:g}{right}"


NonNegative = Annotated[float, Range(0)]
Positive = Annotated[float, Range(0, open=True)]
DecayRate = Annotated[float, Range(0, 1)]
Share = Annotated[float, Range(0, 1, closed=True)]
Count = Annotated[int, Range(0, 2**63)]
PositiveCount = Annotated[int, Range(1, 2**63)]

# From a name and a value to the value in plain form.
Validator = Callable[[str, Any], Any]


def conform(name: str, value: Any, annotation: Any) -> Any:
    """`value` in the plain form of `annotation`, or an error that says what `name` must be."""
    return _validator(annotation)(name, value)


def conform_fields(instance: Any) -> None:
    """Check every field of a dataclass instance, and store it in plain form."""
    kind: Any = type(instance)
    for field, name, validator in _field_validators(kind):
        value = getattr(instance, field)
        if (plain := validator(name, value)) is not value:
            object.__setattr__(instance, field, plain)


@functools.cache  # reading an annotation takes far longer than checking a value
def _field_validators(kind: Any) -> list[tuple[str, str, Validator]]:
    types = field_types(kind).items()
    return [(name, f"{kind.__name__}: {name}", _validator(own)) for name, own in types]


@functools.cache
def field_types(kind: Any) -> dict[str, Any]:
    """The annotation of each field of a dataclass, also where that was written as text."""
    found = {field.name: field.type for field in dataclasses.fields(kind)}
    if any(isinstance(annotation, str) for annotation in found.values()):
        hints = typing.get_type_hints(kind, include_extras=True)
        return {name: hints[name] for name in found}
    return found


def _validator(annotation: Any) -> Validator:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated and isinstance(arguments[1], Range):
        return functools.partial(_conform_range, _validator(arguments[0]), arguments[1])
    if origin in (Annotated, typing.Union, types.UnionType):
        first = _validator(arguments[0])
        if type(None) in arguments:
            return lambda name, value: None if value is None else first(name, value)
        return first
    if origin is Literal:
        return functools.partial(_conform_literal, arguments)
    if origin is tuple and arguments[-1] is ...:
        return functools.partial(_conform_sequence, _validator(arguments[0]))
    if origin is tuple:
        return functools.partial(_conform_tuple, [_validator(member) for member in arguments])
    if origin is dict:
        return functools.partial(_conform_dict, _validator(arguments[0]), _validator(arguments[1]))
    return functools.partial(_conform_single, origin or annotation)


def _conform_range(number: Validator, interval: Range, name: str, value: Any) -> Any:
    value = number(name, value)
    if not interval.holds(value):
        raise ValueError(f"{name} must lie in {interval}, got {value!r}")
    return value


def _conform_literal(choices: tuple[Any, ...], name: str, value: Any) -> Any:
    if not isinstance(value, tuple(map(type, choices))) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")
    return value


def _conform_sequence(member: Validator, name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list or tuple, got {value!r}")
    return tuple([member(f"{name}[{i}]", entry) for i, entry in enumerate(value)])


def _conform_tuple(members: list[Validator], name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list or tuple, got {value!r}")
    if len(value) != len(members):
        raise ValueError(f"{name} must have {len(members)} entries, got {len(value)}")
    return tuple(member(f"{name}[{i}]", value[i]) for i, member in enumerate(members))


def _conform_dict(key: Validator, entry: Validator, name: str, value: Any) -> dict[Any, Any]:
    pairs, of_key = _conform_single(dict, name, value).items(), f"a key of {name}"
    return {key(of_key, k): entry(f"{name}[{k!r}]", v) for k, v in pairs}


def _conform_single(kind: Any, name: str, value: Any) -> Any:
    if type(value) is kind or kind is Any:
        return value
    if kind in (float, int, bool) and getattr(value, "shape", None) == ():
        value = value.item()
    if kind is float and isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return float(value)
    if kind is np.ndarray and isinstance(value, np.generic | float):
        return np.asarray(value)
    if kind is np.ndarray and getattr(value, "stands_for_array", False):
        return value
    if not isinstance(value, kind) or (kind is int and type(value) is bool):
        raise TypeError(f"{name} must be of type {kind.__name__}, got {value!r:.60}")
    return value


def choose(what: str, name: str, known: Iterable[str]) -> str:
    """The known name that `name` means, whatever its case; otherwise an error with a suggestion."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    if name.lower() in by_lowercase:
        return by_lowercase[name.lower()]
    close = difflib.get_close_matches(name.lower(), by_lowercase, n=2)
    hint = f" Did you mean {' or '.join(by_lowercase[c] for c in close)}?" if close else ""
    raise ValueError(f"unknown {what} {name!r}.{hint} Known: {', '.join(by_lowercase.values())}")
