"""Turns Ctrl-C, SIGTERM and a closed terminal into a request, so that a run can save first."""

import signal
from types import FrameType
from typing import Any, Self

import mlx.core as mx

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StoppedError(Exception):
    """A signal has asked the run to stop. Its argument is the signal's number."""


class Signals:
    """A block in which the first signal is only noted. A second Ctrl-C takes effect at once."""

    def __enter__(self) -> Self:
        self._received = 0
        # Under nohup, a signal that is ignored must stay so.
        heard = [number for number in SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
        self._handlers = {number: signal.signal(number, self._note) for number in heard}
        return self

    def __exit__(self, *error: Any) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number

    def raise_if_received(self) -> None:
        """Every rank must call this at the same point, so that all of them stop together."""
        if number := mx.distributed.all_max(mx.array(self._received), stream=mx.cpu).item():
            raise StoppedError(number)
