"""What the `state` of a `MultiOptimizer` shows: its optimizers' states, under "states"."""

from collections.abc import Iterable, Sequence
from typing import Any

from mlx_backend.optimizers.source import Source
from mlx_backend.optimizers.state_view import PACKED, StateDict
from mlx_backend.optimizers.whole_update import undoing_all
from mlx_backend.state.epochs import EPOCH, Epochs
from mlx_backend.state.store import array_paths
from mlx_backend.state.undo import UndoneOnError
from refopt import RecordError

STATES = "states"


class MultiSource(Source):
    """Hands each change on to the optimizers."""

    def __init__(self) -> None:
        super().__init__()
        self._optimizers: Sequence[Any] = ()
        self._epochs = Epochs()
        self._packed: dict[str, Any] = {STATES: [], EPOCH: self._epochs.new()}

    def show(self, optimizers: Sequence[Any]) -> None:
        """Show the states of these optimizers from now on."""
        self._optimizers = optimizers
        self._packed[STATES] = list(map(_packed_state, optimizers))
        self.force_retrace()

    def force_retrace(self) -> None:
        """Make every compiled step that reads this state trace again."""
        self._packed[EPOCH] = self._epochs.new()

    @property
    def packed(self) -> dict[str, Any]:
        states = self._packed[STATES]
        for number, new in enumerate(map(_packed_state, self._optimizers)):
            if PACKED not in new and new is not states[number]:
                if array_paths(new) != array_paths(states[number]):
                    self.force_retrace()
                states[number] = new
        return self._packed

    def root(self) -> Any:
        """The whole state. An optimizer of MLX may have been given another dict meanwhile."""
        root = self.branch("")
        root.give_to_mlx(self.packed)
        return root

    def is_list(self, path: str) -> bool:
        return path == STATES

    def contents(self, path: str) -> dict[Any, Any]:
        if not path:
            return {STATES: self.branch(STATES)}
        return {i: optimizer.state for i, optimizer in enumerate(self._optimizers)}

    def paths_below(self, path: str) -> Iterable[str]:
        return [path]

    def write(self, path: str, given: dict[Any, Any], removed: list[Any]) -> None:
        count = len(self._optimizers)
        if not path and (given or removed):
            given = {STATES: given[PACKED][STATES]} if PACKED in given else given
            states = given.get(STATES, [{}] * count)
            if given.keys() - {STATES} or len(states) != count:
                raise RecordError(f'expected {count} states under "{STATES}", and nothing else')
            given = dict(enumerate(states))
        elif removed or max(given, default=0) >= count:
            raise RecordError(f'"{STATES}" has one state for each of the {count} optimizers')
        with UndoneOnError(undoing_all(self._optimizers)):
            for number, state in given.items():
                self._optimizers[number].state = state
        self.root()

    def recorded(self, path: str) -> list[Any]:
        return [state.recorded() for state in self._own_states()]

    def adopt(self, path: str, recorded: Any) -> None:
        states = self._own_states()
        if not isinstance(recorded, list) or len(recorded) != len(states):
            raise RecordError(f"it does not hold the states of {len(states)} optimizers")
        with UndoneOnError(undoing_all(self._optimizers)):
            for state, own in zip(states, recorded, strict=True):
                state.source.adopt("", own)

    def _own_states(self) -> list[StateDict]:
        states = [optimizer.state for optimizer in self._optimizers]
        if not all(isinstance(state, StateDict) for state in states):
            raise TypeError("an item needs every part to be an optimizer of mlx_backend")
        return states


def _packed_state(optimizer: Any) -> Any:
    state = optimizer.state
    return {PACKED: state.source.packed} if isinstance(state, StateDict) else state
