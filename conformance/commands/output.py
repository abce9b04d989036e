"""Standard output for a command whose reader may leave early, as `head` does."""

import os
from collections.abc import Callable
from typing import Any, TextIO


class Output:
    """Drops what nobody reads, so that reports are still written and the exit status is true."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._unless_closed(self.stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._unless_closed(self.stream.flush)

    def _unless_closed(self, method: Callable[..., Any], *arguments: str) -> None:
        try:
            method(*arguments)
        except BrokenPipeError:
            # Python flushes the stream once more when it exits.
            os.dup2(nowhere := os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
            os.close(nowhere)
