"""Turns the small patterns of a large case into its tensors. docs/protocol.md has the method.

A rule treats equal elements, equal rows and equal columns alike. So a tensor that repeats a
pattern's entries has results that repeat in the same way, and a record needs each only once.
"""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.protocol.case import Case
from conformance.protocol.judge import PIECE
from conformance.protocol.requests import rule_of
from refopt.arrays import Array, Shape
from refopt.rule import Rule
from refopt.tree_values import has_tree_values

BANDS = 4


def picks(length: int, entries: int, seed: int) -> Array:
    """For each place along an axis, which of the pattern's entries it gets.

    Each quarter of the axis draws from its own quarter of the entries, without any period.
    """
    if length == entries:
        return np.arange(length)
    found, each = np.empty(length, np.intp), entries // BANDS
    for start in range(0, length, PIECE):
        place = np.arange(start, min(start + PIECE, length), dtype=np.uint32)
        mixed = place + np.uint32(seed * 0x9E3779B1 % 2**32)
        for shift, factor in ((15, 0x2C1B3C6D), (12, 0x297A2D39), (15, 1)):
            mixed = (mixed ^ mixed >> shift) * np.uint32(factor)
        band = (BANDS * place // length + seed) % BANDS
        found[start : start + PIECE] = band * each + mixed % each
    return found


class Spreader:
    """Spreads the arrays that belong to one tensor: parameter, gradients, moments and results."""

    def __init__(self, pattern: Shape, shape: Shape, number: int) -> None:
        self.shape, self.is_flat = tuple(shape), len(pattern) == 1
        self.is_copy = self.shape == tuple(pattern)
        lengths = (math.prod(shape),) if self.is_flat else shape
        pairs = enumerate(zip(lengths, pattern, strict=True))
        self.picks = [picks(length, entries, number + axis) for axis, (length, entries) in pairs]

    def _picks_for(self, shape: Shape) -> list[Any]:
        """A moment may have one number for a whole axis."""
        return [[0] if length == 1 else own for own, length in zip(self.picks, shape, strict=False)]

    def __call__(self, array: Any) -> Any:
        if self.is_copy or not np.ndim(array):
            return copy.copy(array)
        if self.is_flat:
            return array.take(self.picks[0]).reshape(self.shape)
        for axis, own in reversed(list(enumerate(self._picks_for(array.shape)))):
            array = array.take(own, axis)
        return array

    def gather(self, array: Array, pattern: Array) -> None:
        """Write the entries that this array repeats into its pattern."""
        if self.is_copy or not pattern.ndim:
            pattern[...] = array
        else:
            places = np.ix_(*self._picks_for(pattern.shape))
            pattern[places] = array.reshape(-1) if self.is_flat else array


def can_spread(rule: Rule[Any], pattern: Shape) -> bool:
    """Whether each array of the state runs along the pattern's axes. A preconditioner does not."""
    return all(
        array.ndim <= len(pattern)
        and all(own in (1, length) for own, length in zip(array.shape, pattern, strict=False))
        for array in rule.blank_state(pattern).arrays().values()
    )


def _tensors(case: Case) -> list[tuple[str, str, Spreader]]:
    """Each tensor's name, the name of its pattern, and its spreader."""
    patterns = case.request["parameters"]
    return [
        (f"w{number}", source, Spreader(patterns[source].shape, shape, number))
        for number, (source, shape) in enumerate(case.tensors)
    ]


def _renamed(path: str, name: str) -> str:
    section, _, *rest = path.split(".")
    return ".".join([section, name, *rest])


def _owner(path: str) -> str | None:
    return path.split(".")[1] if "." in path else None


def spread(case: Case) -> Case:
    """The case as a target gets it. One without patterns is returned as it is."""
    if not case.tensors:
        return case
    request, tensors = case.request, _tensors(case)

    def arrays(given: dict[str, Any]) -> dict[str, Any]:
        return {name: of(given[source]) for name, source, of in tensors if source in given}

    state = request["state"] and {
        name: {field: of(value) for field, value in request["state"][source].items()}
        for name, source, of in tensors
    }
    steps = [step | {"gradients": arrays(step["gradients"])} for step in request["steps"]]
    request = request | {
        "parameters": arrays(request["parameters"]),
        "state": state,
        "steps": steps,
    }
    expected = {path: own for path, own in case.expected.items() if not _owner(path)}
    for name, source, of in tensors:
        for path, own in case.expected.items():
            if _owner(path) == source:
                full = {key: of(own[key]) for key in ("value", "tolerance")}
                expected[_renamed(path, name)] = own | full
    return replace(case, request=request, expected=expected, tensors=[])


def depends_on_size(case: Case) -> bool:
    """Whether the patterns alone would step otherwise than the tensors do, as with a norm."""
    if not case.tensors or case.request["clipping"]:
        return bool(case.tensors)
    patterns, rule = case.request["parameters"], rule_of(case.request)
    grows = any(tuple(shape) != patterns[source].shape for source, shape in case.tensors)
    sums_within = not rule.POINTWISE or rule.cautious == "rescaled"
    return has_tree_values(rule) or (grows and sums_within)


def with_gathered_expectations(case: Case, full: Case) -> Case:
    """The case with its patterns' own expectations replaced by those of its spread form."""
    expected = copy.deepcopy(case.expected)
    expected |= {path: own for path, own in full.expected.items() if not _owner(path)}
    for name, source, of in _tensors(case):
        for path in [path for path in expected if _owner(path) == source]:
            # Which moments there are may depend on the size, as with Adafactor's factoring.
            if (whole := full.expected.get(_renamed(path, name))) is None:
                del expected[path]
                continue
            for key in ("value", "tolerance"):
                of.gather(whole[key], expected[path][key])
    return replace(case, expected=expected)
