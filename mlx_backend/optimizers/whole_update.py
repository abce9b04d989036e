"""An `update` in two stages, of which Ctrl-C or an error leaves both done or neither."""

from collections.abc import Sequence
from typing import Any

import mlx.nn
from mlx.utils import tree_map

from mlx_backend.engine.trees import Pairs
from mlx_backend.state.undo import Undo, UndoneOnError
from refopt.trees import Tree


def update_wholly(optimizer: Any, model: mlx.nn.Module, gradients: Tree) -> None:
    """`model.update(optimizer.apply_gradients(gradients, model))`, all or nothing."""
    pairs = Pairs(gradients, model)
    with UndoneOnError(_undoing(optimizer), pairs.restoring()):
        model.update(optimizer.apply_gradients(gradients, model))


def undoing_all(optimizers: Sequence[Any]) -> Undo:
    """A call that undoes all steps from now on, also for optimizers of `mlx.optimizers`."""
    undos = list(map(_undoing, optimizers))
    return lambda: [undo() for undo in undos]


def _undoing(optimizer: Any) -> Undo:
    if hasattr(optimizer, "_undoing"):
        return optimizer._undoing()
    state = optimizer.state
    before = tree_map(lambda leaf: leaf, state)

    def undo() -> None:
        state.clear()
        state.update(before)
        optimizer.state = state

    return undo
