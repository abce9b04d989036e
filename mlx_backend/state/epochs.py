"""Tells a user's compiled step which of its traces to use.

`mx.compile` keeps a graph for as long as the shapes of its inputs stay the same. So the state has
one array, the epoch, that says nothing but through its length.
"""

import mlx.core as mx

from mlx_backend.kernels.workarounds import try_async_eval

EPOCH = "epoch"
NO_TURN = "no_turn"  # a second such array; see `mlx_backend.engine.turns`
MOST_TRAINABLE_SETS = 4096


class Epochs:
    """Hands out epochs. An old one comes back only for the same trainable parameters."""

    def __init__(self) -> None:
        self._present = self._latest = 0
        self._by_trainable: dict[int, int] = {}
        self._trainable: int | None = None

    def present(self) -> mx.array:
        """The epoch that applies now. It is a broadcast, and takes no memory however long it is."""
        epoch = mx.broadcast_to(mx.array(False), (self._present,))
        try_async_eval([epoch])  # left lazy, it could not be read from another thread
        return epoch

    def new(self) -> mx.array:
        """An epoch that has no trace. No earlier one will come back."""
        self._by_trainable, self._trainable = {}, None
        self._present = self._latest = self._latest + 1
        return self.present()

    def for_trainable(self, paths: frozenset[str]) -> mx.array:
        """The epoch whose traces step just these parameters."""
        if len(self._by_trainable) >= MOST_TRAINABLE_SETS:
            self._by_trainable = {}
        self._trainable, self._latest = hash(paths), self._latest + 1
        self._present = self._by_trainable.setdefault(self._trainable, self._latest)
        return self.present()

    def note_step(self, stepping: frozenset[str]) -> None:
        """A step of other parameters may be a trace, which spoils the present epoch for reuse."""
        if self._trainable is not None and self._trainable != hash(stepping):
            self._by_trainable.pop(self._trainable, None)
