"""The methods that give the weights to evaluate, for one optimizer and for several."""

import contextlib
from collections.abc import Iterator

import mlx.core as mx
import mlx.nn

from refopt import trees
from refopt.trees import Tree


class Evaluates:
    """The part of an optimizer that knows weights other than those that it trains."""

    def _evaluation_leaves(self, leaves: dict[str, mx.array]) -> dict[str, mx.array]:
        raise NotImplementedError

    def evaluation_parameters(self, model: Tree) -> Tree:
        """The weights to evaluate or to ship, in a tree like `model.parameters()`.

        Each is the first that there is of: its `ema`, a point of the rule's own such as the
        average of ScheduleFreeAdamW, Lookahead's slow weights, and the parameter itself. Nothing
        changes. If state is sharded, every rank must call this.
        """
        tree = model.parameters() if isinstance(model, mlx.nn.Module) else model
        leaves = trees.flatten(tree)
        return trees.with_leaves(tree, leaves | self._evaluation_leaves(leaves))

    @contextlib.contextmanager
    def evaluating(self, model: mlx.nn.Module) -> Iterator[None]:
        """A block in which the model has those weights. Afterwards it has its own again."""
        trained = model.parameters()
        try:
            model.update(self.evaluation_parameters(model))
            yield
        finally:
            model.update(trained)
