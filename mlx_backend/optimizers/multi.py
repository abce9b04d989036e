"""Several optimizers as one, as in `mlx.optimizers`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
import mlx.optimizers
import numpy as np

import refopt
from mlx_backend.engine.trees import shaped_like
from mlx_backend.optimizers.base import RuleOptimizer, trainable
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.saving import SavesRuns
from refopt import RecordError, trees
from refopt.groups import Predicate
from refopt.trees import Tree


class MultiOptimizer(SavesRuns, mlx.optimizers.Optimizer):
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
        self._ratios = [1.0] * len(optimizers)

    def _parts(self, tree: Tree, parameters: Tree) -> list[Tree]:
        """For each optimizer, the tree with empty dicts in place of the others' leaves."""
        leaves = trees.flatten(tree)
        if sparse := [path for path, g in leaves.items() if isinstance(g, refopt.RowGradient)]:
            tables = trees.flatten(parameters)
            trees.check_gradients_have_parameters(sparse, tables)
            leaves |= {path: tables[path] for path in sparse}
        chosen = {
            path: next((i for i, takes in enumerate(self.filters) if takes(path, leaf)), -1)
            for path, leaf in leaves.items()
        }
        numbers = [*range(len(self.filters)), -1]
        return [trees.with_leaves(tree, {p: {} for p in leaves if chosen[p] != n}) for n in numbers]

    def init(self, parameters: Tree) -> None:
        """Make state for these parameters."""
        for optimizer, part in zip(
            self.optimizers, self._parts(trainable(parameters), parameters), strict=True
        ):
            optimizer.init(part)

    def apply_gradients(self, gradients: Tree, parameters: Tree) -> Tree:
        """The new parameters. If one optimizer refuses its part, none has stepped."""
        new: dict[str, mx.array] = {}
        with self._transaction():
            parts = self._parts(gradients, parameters)
            for optimizer, part in zip(self.optimizers, parts, strict=True):
                new |= trees.flatten(optimizer.apply_gradients(part, parameters))
        return shaped_like(gradients, map(new.__getitem__, trees.flatten(gradients)))

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self.optimizers:
                if isinstance(optimizer, RuleOptimizer):
                    stack.enter_context(optimizer.transaction())
            yield

    @property
    def state(self) -> dict[str, Any]:
        """The optimizers' states, under "states"."""
        return self._state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        if len(state.get("states", ())) != len(self.optimizers):
            raise RecordError(f'expected {len(self.optimizers)} states under "states"')
        with self._transaction():
            for optimizer, own in zip(self.optimizers, state["states"], strict=True):
                optimizer.state = own
        self._state["states"] = [optimizer.state for optimizer in self.optimizers]

    @property
    def kernels(self) -> str | None:
        """What the latest step ran: the generated kernels of any part, or else "graph"."""
        ran = [getattr(optimizer, "kernels", None) for optimizer in self.optimizers]
        return next((name for name in ran if name not in (None, "graph")), None) or next(
            filter(None, ran), None
        )

    @property
    def step(self) -> mx.array:
        """The first optimizer's step count."""
        return self.optimizers[0].step

    @property
    def learning_rate(self) -> mx.array:
        """The first optimizer's rate. Setting it keeps the ratios of the rates."""
        # A copy, or `learning_rate *= 0.5` would change the first rate before the ratios are read.
        return self.optimizers[0].learning_rate * 1

    @learning_rate.setter
    def learning_rate(self, rate: Number) -> None:
        self._read_ratios()
        for optimizer, ratio in zip(self.optimizers, self._ratios, strict=True):
            optimizer.learning_rate = (
                (lambda step, ratio=ratio: rate(step) * ratio) if callable(rate) else rate * ratio
            )

    def _read_ratios(self) -> None:
        """While the first rate is 0, the ratios from before hold. So do those that only rounded."""
        first, *_ = rates = [float(optimizer.learning_rate) for optimizer in self.optimizers]
        if first and not np.allclose(np.divide(rates, first), self._ratios, rtol=1e-6, atol=0):
            self._ratios = [rate / first for rate in rates]
