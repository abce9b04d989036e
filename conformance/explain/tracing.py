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
    return inspect.cleandoc(kind.step.__doc__ or "Its step has no docstring with equations.")


def idea(kind: type[refopt.Rule[Any]]) -> list[str]:
    """The paragraphs at the top of the rule's file, or those of a user's class."""
    if kind.__module__.startswith("refopt."):
        paragraphs = (inspect.getdoc(inspect.getmodule(kind)) or "").split("\n\n")
    else:
        paragraphs = inspect.cleandoc(kind.__doc__ or "").partition("Args:")[0].split("\n\n")
    # A dataclass without a docstring is given its signature as one.
    written = (text for text in paragraphs if text and not text.startswith(f"{kind.__name__}("))
    return [" ".join(text.split()) for text in written]
