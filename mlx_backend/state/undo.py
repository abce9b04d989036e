"""Blocks that take effect whole or not at all."""

from collections.abc import Callable
from typing import Any

Undo = Callable[[], object]


class UndoneOnError:
    """A block after which these are called if it raises.

    It is no generator: after a Ctrl-C on the way out, one would undo when it is collected.
    """

    def __init__(self, *undos: Undo) -> None:
        self._undos = undos

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: type[BaseException] | None, *_: Any) -> None:
        if error:
            for undo in self._undos:
                undo()
