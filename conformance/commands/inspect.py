"""`refopt inspect`"""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from conformance.reports.files import strict
from conformance.reports.terminal import printable
from refopt.arrays import Array
from refopt.records.files import blaming, read_item

CHUNK = 1 << 20  # elements widened at a time, so that a large tensor costs no large copy


def run(arguments: Namespace, console: Console) -> int:
    item = _read(arguments.file)
    if arguments.other:
        found = differences(item, _read(arguments.other))
        lines = [f"{path}: {what}" for path, what in found.items()] or ["The records are equal."]
        print(json.dumps(found, indent=1) if arguments.json else printable("\n".join(lines)))
        return int(bool(found))
    if arguments.json:
        print(json.dumps(strict(summary(item)), indent=1))
    else:
        console.print(_grow(Tree(Text(printable(str(arguments.file)), "bold")), item))
    return 0


def _read(path: Path) -> Any:
    with blaming(path):
        return _unwrapped(read_item(path, copy=False))


def _unwrapped(item: Any) -> Any:
    """The item with a user's own values under their own keys, and not as a record wraps them."""
    if isinstance(item, list):
        return [_unwrapped(entry) for entry in item]
    if not isinstance(item, dict):
        return item
    match entries := {key: _unwrapped(entry) for key, entry in item.items()}:
        case {"type": str("Wrapped"), "kind": str("dict"), "content": list(flat)}:
            pairs = zip(flat[::2], flat[1::2], strict=False)
            named = {str(key): entry for key, entry in pairs}
            return named if 2 * len(named) == len(flat) else entries
        case {"type": str("Wrapped"), "content": value} | {"type": str("MlxArray"), "array": value}:
            return value
    return entries


def _chunks(array: Array) -> Any:
    flat = array.reshape(-1)
    for start in range(0, flat.size, CHUNK):
        chunk = flat[start : start + CHUNK]
        yield (abs(chunk) if np.iscomplexobj(chunk) else chunk).astype(np.float64)


def statistics(array: Array) -> dict[str, Any]:
    """The shape, the dtype, and the range, mean and root mean square of the finite elements."""
    count, total, squares, low, high = 0, 0.0, 0.0, np.inf, -np.inf
    for chunk in _chunks(array):
        finite = chunk[np.isfinite(chunk)]
        with np.errstate(over="ignore"):
            count, total, squares = (
                count + finite.size,
                total + finite.sum(),
                squares + finite @ finite,
            )
        low, high = finite.min(initial=low), finite.max(initial=high)
    described = {
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        "nonfinite": array.size - count,
    }
    numbers = (
        {"min": low, "max": high, "mean": total / count, "rms": (squares / count) ** 0.5}
        if count
        else {}
    )
    return described | {name: float(number) for name, number in numbers.items()}


def summary(item: Any) -> Any:
    """The item with statistics in place of each array."""
    if isinstance(item, dict):
        return {key: summary(entry) for key, entry in item.items()}
    if isinstance(item, list):
        return [summary(entry) for entry in item]
    return statistics(item) if isinstance(item, np.ndarray) else item


def _children(item: Any) -> dict[str, Any] | None:
    if isinstance(item, list) and any(isinstance(e, dict | list | np.ndarray) for e in item):
        return {str(i): entry for i, entry in enumerate(item)}
    return item if isinstance(item, dict) else None


def _grow(tree: Tree, item: Any) -> Tree:
    children = _children(item)
    for name, child in ({"value": item} if children is None else children).items():
        if _children(child):
            _grow(tree.add(Text(printable(name), "bold")), child)
        elif child is not None:
            text = Text(printable(f"{name}: {_described(child)}"))
            tree.add(text).style = "red" if "NON-FINITE" in text.plain else "tree"
    return tree


def _described(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return str(value)
    facts = statistics(value)
    text = f"{facts['dtype']}{facts['shape']}"
    if "min" in facts:
        text += " {min:.3g} to {max:.3g}, mean {mean:.3g}, rms {rms:.3g}".format(**facts)
    return text + f", {facts['nonfinite']} NON-FINITE" * bool(facts["nonfinite"])


def differences(a: Any, b: Any, path: str = "") -> dict[str, str]:
    """What differs, by path."""
    first, second = _children(a), _children(b)
    if first is not None and second is not None:
        found: dict[str, str] = {}
        for key in first | second:
            where = f"{path}/{key}" if path else key
            if key in first and key in second:
                found |= differences(first[key], second[key], where)
            else:
                found[where] = f"only in the {'first' if key in first else 'second'} file"
        return found
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape):
        old, new = _described(a), _described(b)
        return {} if old == new else {path: f"{old:.200} against {new:.200}"}
    count, largest = 0, 0.0
    for x, y in zip(_chunks(a), _chunks(b), strict=True):
        unequal = (x != y) & ~(np.isnan(x) & np.isnan(y))
        count, largest = (
            count + unequal.sum(),
            np.max(abs(x[unequal] - y[unequal]), initial=largest),
        )
    notes = [f"{a.dtype.name} against {b.dtype.name}"] * (a.dtype != b.dtype)
    notes += [f"{count} of {a.size} elements differ, by up to {largest:.3g}"] * bool(count)
    if not notes and a.tobytes() != b.tobytes():
        notes = ["their bits differ"]
    return {path: "; ".join(notes)} if notes else {}
