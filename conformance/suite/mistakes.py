"""Plausible mistakes, each a small substitution in the source of one function of the reference."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

from refopt.stepping import blank_state_of


@dataclass(frozen=True)
class Mistake:
    """`old` must occur exactly once in the function, as `ast.unparse` prints it.

    Attributes:
        description: What a wrong implementation does, in words that its author can act on.
    """

    id: str
    description: str
    function: Callable[..., Any]
    old: str
    new: str

    @functools.cached_property
    def code(self) -> CodeType:
        """The function's code with the mistake in it."""
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(self.function))).body[0]
        if ast.get_docstring(definition):
            del definition.body[0]
        source = ast.unparse(definition)
        if source.count(self.old) != 1:
            raise ValueError(f"{self.id}: {self.old!r} occurs {source.count(self.old)} times")
        module = compile(source.replace(self.old, self.new), f"<{self.id}>", "exec")
        return next(
            constant
            for constant in module.co_consts
            if isinstance(constant, CodeType) and constant.co_name == definition.name
        )

    @contextmanager
    def planted(self) -> Iterator[None]:
        """Within this block the reference makes this mistake, in every thread."""
        function = inspect.unwrap(getattr(self.function, "__func__", self.function))
        right, function.__code__ = function.__code__, self.code
        blank_state_of.cache_clear()
        try:
            yield
        finally:
            function.__code__ = right
            blank_state_of.cache_clear()


def mistakes_in(function: Callable[..., Any], *rows: tuple[str, str, str, str]) -> list[Mistake]:
    """Mistakes in one function, from rows of id, description, old text and new text."""
    return [Mistake(id, description, function, old, new) for id, description, old, new in rows]
