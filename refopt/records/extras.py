"""A user's own values in a record. Each comes back equal and of its own type, or is refused."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from refopt.arrays import Array
from refopt.records.items import Recordable


@dataclass(frozen=True, eq=False)
class MlxArray(Recordable):
    """An array that the backend gives back as one of MLX."""

    array: Array


@dataclass(frozen=True, eq=False)
class Wrapped(Recordable):
    """A value of a kind that items lack. Reading the record gives the value itself."""

    kind: str
    content: Any

    @classmethod
    def from_fields(cls, **fields: Any) -> Any:
        """The value that was wrapped."""
        own = cls(**fields)
        kind, content = own.kind, own.content
        if kind == "tuple" and isinstance(content, list):
            return tuple(content)
        if kind == "dict" and isinstance(content, list):
            return dict(zip(content[::2], content[1::2], strict=True))
        if kind == "int" and isinstance(content, str):
            return int(content, 16)
        if kind == "bytes" and isinstance(content, np.ndarray):
            return content.tobytes()
        if kind == "scalar" and isinstance(content, np.ndarray):
            return content[()]
        raise ValueError(f"{kind!r:.60} cannot be made from {type(content).__name__}")


def wrapped(value: Any, name: str) -> Any:
    """The value in a form that a record keeps exactly. An error calls it by `name`."""
    kind = type(value)
    if kind is dict:
        entries = {key: wrapped(entry, f"{name}[{key!r}]") for key, entry in value.items()}
        if _is_a_map(value):
            return entries
        keys = [wrapped(key, f"a key of {name}") for key in entries]
        return Wrapped(
            "dict", [x for pair in zip(keys, entries.values(), strict=True) for x in pair]
        )
    if kind in (list, tuple):
        members = [wrapped(entry, f"{name}[{i}]") for i, entry in enumerate(value)]
        return members if kind is list else Wrapped("tuple", members)
    if kind is int and not -(2**64) <= value < 2**64:
        return Wrapped("int", hex(value))
    if kind is bytes:
        return Wrapped("bytes", np.frombuffer(value, np.uint8))
    if isinstance(value, np.generic):
        return Wrapped("scalar", np.asarray(value))
    if value is None or kind in (bool, int, float, str, np.ndarray, MlxArray):
        return value
    raise TypeError(
        f"{name} is of type {kind.__name__}, which cannot be saved. Use None, numbers, text, "
        "bytes and arrays, in plain dicts, lists and tuples"
    )


def _is_a_map(value: dict[Any, Any]) -> bool:
    """Whether a record's map, whose keys are text and sorted, gives this dict back."""
    if any(type(key) is not str for key in value) or "type" in value:
        return False
    order = [(len(text), text) for text in map(str.encode, value)]
    return order == sorted(order)


def mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of plain dicts, lists and tuples, in which everything else is converted."""
    if type(value) is dict:
        return {key: mapped(entry, convert) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(entry, convert) for entry in value)
    return convert(value)
