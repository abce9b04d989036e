"""The length of `state["layout"]`, by which a user's compiled step picks one of its traces."""

MOST_TRAINABLE_SETS = 4096


class LayoutLengths:
    """Hands out lengths. An old one comes back only for the trainable parameters that it was for.

    Attributes:
        present: The length that applies now.
    """

    def __init__(self) -> None:
        self.present = self._longest = 0
        self._by_trainable: dict[int, int] = {}
        self._trainable: int | None = None

    def take_new(self, least: int) -> None:
        """Go to a length that has no trace, and never come back to an earlier one."""
        self._by_trainable, self._trainable = {}, None
        self.present = self._longest = max(least, self._longest + 1)

    def take_for(self, trainable: frozenset[str], least: int) -> None:
        """Go to the length whose traces step just these parameters."""
        known = self._by_trainable if len(self._by_trainable) < MOST_TRAINABLE_SETS else {}
        if hash(trainable) not in known:
            self.take_new(least)
        self._by_trainable, self._trainable = known, hash(trainable)
        self.present = known.setdefault(self._trainable, self.present)

    def note_step(self, stepping: frozenset[str]) -> None:
        """A step of other parameters may be a trace, which spoils the present length for reuse."""
        if self._trainable is not None and self._trainable != hash(stepping):
            self._by_trainable.pop(self._trainable, None)
