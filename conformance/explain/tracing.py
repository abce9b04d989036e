"""Reads the intermediate values of a rule's real `step`, by watching its local variables."""

import inspect
import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np

import refopt
from refopt.arrays import Array

WATCHED_MODULES = ("refopt.rules.", "refopt.add_ons")


@dataclass
class Trace:
    """The values that each variable took during one step, in order.

    A variable of `step` goes by its name, such as "m". One of a helper has the helper's name in
    front, such as "second_moment.r". What a function returned is its variable "return". To read a
    variable that was never assigned is a LookupError.
    """

    rule: refopt.Rule[Any]
    history: dict[str, list[Any]] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        """The last value of a variable."""
        return self.history[name][-1]

    def note(self, name: str, value: Any) -> None:
        """Record the value if it is new. The variables stay in the order of their last change."""
        is_data = isinstance(value, int | float | np.number | np.ndarray | tuple | refopt.State)
        if is_data and (name not in self.history or self[name] is not value):
            self.history[name] = [*self.history.pop(name, []), value]


def traced_step(rule: refopt.Rule[Any], x: Array, g: Array, state: Any) -> tuple[Array, Any, Trace]:
    """One step, and every value that it and its helpers assigned."""
    step_code = inspect.unwrap(type(rule).step).__code__
    trace, has_returned = Trace(rule), False

    def enter(frame: FrameType, event: str, argument: Any) -> Any:
        is_helper = frame.f_globals.get("__name__", "").startswith(WATCHED_MODULES)
        # A cautious rule takes a second step without weight decay, which is not the one to show.
        is_watched = not has_returned and (is_helper or frame.f_code is step_code)
        return watch(frame, event, argument) if is_watched else None

    def watch(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal has_returned
        is_step = frame.f_code is step_code
        prefix = "" if is_step else f"{frame.f_code.co_name}."
        for name, value in frame.f_locals.items():
            trace.note(prefix + name, value)
        if event == "return":
            trace.note(prefix + "return", argument)
            has_returned |= is_step
        return watch

    previous = sys.gettrace()
    sys.settrace(enter)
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
