"""What the `state` of a `MultiOptimizer` shows: its optimizers' states, under "states"."""

from collections.abc import Iterable
from typing import Any

from mlx_backend.optimizers.state_view import PACKED, Source, StateDict
from mlx_backend.optimizers.whole_update import undoing_all
from mlx_backend.state.undo import UndoneOnError
from refopt import RecordError

STATES = "states"


class MultiSource(Source):
    """Hands each change on to the optimizers."""

    def __init__(self, optimizers: list[Any]) -> None:
        super().__init__()
        self._optimizers, self._packed = optimizers, dict[str, Any]()

    @property
    def packed(self) -> dict[str, Any]:
        states = (optimizer.state for optimizer in self._optimizers)
        self._packed[STATES] = [
            {PACKED: state.source.packed} if isinstance(state, StateDict) else state
            for state in states
        ]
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
            given = given.get(PACKED, given)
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
