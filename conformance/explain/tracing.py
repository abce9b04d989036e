"""Reads the intermediate values of a rule's real `step`, by watching its local variables."""

import inspect
import sys
from types import FrameType
from typing import Any

import numpy as np

import refopt
from refopt.arrays import Array

# Each value is under the line that assigned it, and its name.
Trace = dict[tuple[int, str], Any]


def traced_step(rule: refopt.Rule[Any], x: Array, g: Array, state: Any) -> tuple[Array, Any, Trace]:
    """One step, and every number or array that it assigned, in order."""
    code = inspect.unwrap(type(rule).step).__code__
    trace: Trace = {}
    seen: dict[str, Any] = {}
    line = 0

    def watch(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal line
        if frame.f_code is not code:
            return None
        for name, value in frame.f_locals.items():
            if isinstance(value, int | float | np.ndarray) and seen.get(name) is not value:
                trace[line, name] = seen[name] = value
        line = frame.f_lineno
        return watch

    previous = sys.gettrace()
    sys.settrace(watch)
    try:
        x, state = rule.step(x, g, state)
    finally:
        sys.settrace(previous)
    return x, state, trace


def equations(kind: type[refopt.Rule[Any]]) -> str:
    """The rule's equations, which stand in the docstring of its `step`."""
    return inspect.getdoc(kind.step) or ""


def idea(kind: type[refopt.Rule[Any]]) -> list[str]:
    """The paragraphs at the top of the rule's file. The last names the paper."""
    text = inspect.getdoc(inspect.getmodule(kind)) or ""
    return [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]
