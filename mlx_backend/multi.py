"""Several optimizers as one, as in `mlx.optimizers`."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.optimizers
from mlx.utils import tree_map

import refopt
from mlx_backend.optimizer import Rate, trainable
from mlx_backend.trees import shaped_like
from refopt import Checkpoint, RecordError, trees
from refopt.groups import Predicate
from refopt.records.files import FilePath, blaming, read_item
from refopt.records.items import Precision
from refopt.trees import Tree


class MultiOptimizer(mlx.optimizers.Optimizer):
    """Gives each parameter to the first optimizer whose filter takes it. The last has no filter.

    Each optimizer clips and skips on its own. For one norm over all, use one with `groups`.

    Args:
        filters: Functions of a parameter's path and its gradient.
    """

    def __init__(self, optimizers: Sequence[Any], filters: Sequence[Predicate] = ()) -> None:
        if len(filters) != len(optimizers) - 1:
            raise ValueError(f"{len(optimizers)} optimizers need {len(optimizers) - 1} filters")
        self.optimizers, self.filters = list(optimizers), list(filters)
        self._state: dict[str, Any] = {"states": [optimizer.state for optimizer in optimizers]}
        self._rates = [optimizer.learning_rate.item() for optimizer in optimizers]

    def _parts(self, tree: Tree) -> list[Tree]:
        """For each optimizer, the tree with empty dicts in place of the others' leaves."""
        leaves = trees.flatten(tree)
        chosen = {
            path: next((i for i, takes in enumerate(self.filters) if takes(path, leaf)), -1)
            for path, leaf in leaves.items()
        }
        numbers = [*range(len(self.filters)), -1]
        return [trees.with_leaves(tree, {p: {} for p in leaves if chosen[p] != n}) for n in numbers]

    def init(self, parameters: Tree) -> None:
        """Make state for these parameters."""
        for optimizer, part in zip(
            self.optimizers, self._parts(trainable(parameters)), strict=True
        ):
            optimizer.init(part)

    def apply_gradients(self, gradients: Tree, parameters: Tree) -> Tree:
        """The new parameters. If one optimizer refuses its part, none has stepped."""
        new: dict[str, mx.array] = {}
        before = [tree_map(lambda a: a, optimizer.state) for optimizer in self.optimizers]
        stepped: list[Any] = []
        try:
            for optimizer, part in zip(self.optimizers, self._parts(gradients), strict=True):
                result = trees.flatten(optimizer.apply_gradients(part, parameters))
                new |= {path: result[path] for path in trees.flatten(part)}
                stepped.append(optimizer)
        except Exception:
            self._set_states(before[: len(stepped)])
            raise
        return shaped_like(gradients, map(new.__getitem__, trees.flatten(gradients)))

    @property
    def state(self) -> dict[str, Any]:
        """The optimizers' states, under "states"."""
        return self._state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        if len(state.get("states", ())) != len(self.optimizers):
            raise RecordError(f'expected {len(self.optimizers)} states under "states"')
        self._set_states(state["states"])

    def _set_states(self, states: Sequence[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.optimizers, states, strict=False):
            optimizer.state = state
        self._state["states"] = [optimizer.state for optimizer in self.optimizers]

    @property
    def step(self) -> mx.array:
        """The first optimizer's step count."""
        return self.optimizers[0].step

    @property
    def learning_rate(self) -> mx.array:
        """The first optimizer's rate. Setting it keeps the ratios of the rates."""
        return self.optimizers[0].learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: Rate) -> None:
        if not self._rates[0]:
            raise ValueError("the first optimizer's rate began at 0, so the rates have no ratios")
        for optimizer, initial in zip(self.optimizers, self._rates, strict=True):
            ratio = initial / self._rates[0]
            optimizer.learning_rate = (
                (lambda step, ratio=ratio: rate(step) * ratio) if callable(rate) else rate * ratio
            )

    def save(self, path: FilePath, model: Tree = None, precision: Precision | None = None) -> None:
        """Write the runs of all optimizers to one file. See `RuleOptimizer.save`."""
        models = [model] + [None] * len(self.filters)
        pairs = zip(self.optimizers, models, strict=True)
        refopt.save(path, [optimizer.checkpoint(model) for optimizer, model in pairs], precision)

    def load(self, path: FilePath, model: Tree = None, keep_hyperparameters: bool = False) -> None:
        """Go on from a file that `save` wrote. See `RuleOptimizer.load`."""
        with blaming(path):
            items = read_item(path, copy=False)
            if not isinstance(items, list) or len(items) != len(self.optimizers):
                raise RecordError(f"it does not hold the runs of {len(self.optimizers)} optimizers")
            commits = [
                optimizer.prepare_restore(
                    Checkpoint.from_item(item), None if i else model, keep_hyperparameters
                )
                for i, (optimizer, item) in enumerate(zip(self.optimizers, items, strict=True))
            ]
        for commit in commits:
            commit()
        if self.learning_rate.item():
            self._rates = [optimizer.learning_rate.item() for optimizer in self.optimizers]
