"""The methods that give the weights to evaluate, for one optimizer and for several."""

import contextlib
from collections.abc import Iterator

import mlx.core as mx
import mlx.nn

from mlx_backend.engine.evaluation import evaluation_leaves
from mlx_backend.engine.stepper import Stepper
from mlx_backend.kernels import device
from refopt import trees
from refopt.trees import Tree


class Evaluates:
    """The part of an optimizer that knows weights other than those that it trains."""

    def _steppers(self) -> list[Stepper]:
        raise NotImplementedError

    def evaluation_parameters(self, model: Tree) -> Tree:
        """The weights to evaluate or to ship, in a tree like `model.parameters()`.

        Each is the first that there is of: its `ema`, a point of the rule's own such as the
        average of ScheduleFreeAdamW, Lookahead's slow weights, and the parameter itself. Nothing
        changes. If state is sharded, every rank must call this.
        """
        tree = model.parameters() if isinstance(model, mlx.nn.Module) else model
        leaves = trees.flatten(tree)
        found: dict[str, mx.array] = {}
        for stepper in self._steppers():
            with device.entered(stepper.place):
                found |= evaluation_leaves(stepper.store, stepper.sharding, model, leaves)
        return trees.with_leaves(tree, leaves | found)

    @contextlib.contextmanager
    def evaluating(self, model: mlx.nn.Module) -> Iterator[None]:
        """A block in which the model has those weights. Afterwards it has its own again.

        Stepping, saving and loading the run are refused inside it.
        """
        trained, steppers = model.parameters(), self._steppers()
        for stepper in steppers:
            stepper.refuse_while_evaluating("evaluating")
        try:
            model.update(self.evaluation_parameters(model))
            for stepper in steppers:
                stepper.is_evaluating = True
            yield
        finally:
            for stepper in steppers:
                stepper.is_evaluating = False
            model.update(trained)
