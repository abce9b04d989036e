"""Writes to a child and reads from it, up to a deadline."""

import os
import selectors
import subprocess
import time

LONGEST_WAIT = 3600.0  # seconds; the system takes no timeout of any length


class Pipes:
    """A child's standard input and output, which raise TimeoutError after so many seconds.

    Nothing here blocks: a process that the child has started may keep the pipes open for ever.
    """

    def __init__(self, child: subprocess.Popen[bytes], timeout: float) -> None:
        assert child.stdin and child.stdout
        self.input, self.output = child.stdin.fileno(), child.stdout.fileno()
        self.deadline = time.monotonic() + timeout
        os.set_blocking(self.input, False)

    def write(self, data: bytes) -> None:
        """Write all of it."""
        rest = memoryview(data)
        while rest:
            self._wait(self.input, selectors.EVENT_WRITE)
            rest = rest[os.write(self.input, rest) :]

    def read(self, size: int) -> bytes:
        """So many bytes, or fewer if the output ends."""
        data = bytearray()
        while len(data) < size:
            self._wait(self.output, selectors.EVENT_READ)
            if not (piece := os.read(self.output, min(size - len(data), 1 << 16))):
                break
            data += piece
        return bytes(data)

    def _wait(self, pipe: int, event: int) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(pipe, event)
            while (left := self.deadline - time.monotonic()) > 0:
                if selector.select(min(left, LONGEST_WAIT)):
                    return
        raise TimeoutError
