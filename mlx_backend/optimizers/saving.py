"""The methods that save and load a run, for one optimizer and for several."""

import contextlib
from collections.abc import Callable
from typing import Any

import refopt
from mlx_backend.engine.stepper import Stepper
from mlx_backend.kernels import device
from mlx_backend.optimizers import checkpoints
from mlx_backend.optimizers.hyperparameters import Hyperparameters
from refopt import Checkpoint, RecordError
from refopt.records.files import FilePath, blaming, read_item
from refopt.records.items import Precision
from refopt.trees import Tree


class SavesRun:
    """The part of `RuleOptimizer` that saves and loads."""

    _hyperparameters: Hyperparameters
    _stepper: Stepper

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        return device.entered(self._stepper.place)

    def save(self, path: FilePath, model: Tree = None, precision: Precision | None = None) -> None:
        """Write the run to a file, atomically. If state is sharded, every rank must call this.

        `model` is a Module or a tree of arrays. `precision` converts the moments, as in
        `refopt.into_item`. The default keeps every bit.
        """
        checkpoint = self.checkpoint(model)
        self._stepper.sharding.on_first_rank(lambda: refopt.save(path, checkpoint, precision))

    def load(self, path: FilePath, model: Tree = None, keep_hyperparameters: bool = False) -> None:
        """Go on from a saved run. If the file does not fit, RecordError, and nothing changes.

        The saved hyperparameters apply, with a warning where they differ from this optimizer's,
        unless `keep_hyperparameters` is set.
        """
        with blaming(path):
            saved = Checkpoint.from_item(read_item(path, copy=False))
            self.prepare_restore(saved, model, keep_hyperparameters)()

    def checkpoint(self, model: Tree = None) -> Checkpoint:
        """The run in the form that the reference continues from, and that `save` writes."""
        with self._on_device():
            return checkpoints.checkpoint(self._hyperparameters, self._stepper.sharding, model)

    def restore(
        self, checkpoint: Checkpoint, model: Tree = None, keep_hyperparameters: bool = False
    ) -> None:
        """`load`, from a checkpoint in memory, such as one from `refopt.interop.from_torch`."""
        self.prepare_restore(checkpoint, model, keep_hyperparameters)()

    def prepare_restore(self, saved: Checkpoint, model: Tree, keep: bool) -> Callable[[], None]:
        """Check and convert a checkpoint. Only calling the result changes anything."""
        with self._on_device():
            return checkpoints.restoring(self._hyperparameters, self._stepper, saved, model, keep)


class SavesRuns:
    """The part of `MultiOptimizer` that saves and loads."""

    optimizers: list[Any]

    def _read_ratios(self) -> None:
        raise NotImplementedError

    def _check_ours(self) -> None:
        if not all(isinstance(optimizer, SavesRun) for optimizer in self.optimizers):
            raise TypeError("save and load need every part to be an optimizer of mlx_backend")

    def save(self, path: FilePath, model: Tree = None, precision: Precision | None = None) -> None:
        """Write the runs of all optimizers to one file. See `RuleOptimizer.save`."""
        self._check_ours()
        models = [model] + [None] * (len(self.optimizers) - 1)
        pairs = zip(self.optimizers, models, strict=True)
        refopt.save(path, [optimizer.checkpoint(model) for optimizer, model in pairs], precision)

    def load(self, path: FilePath, model: Tree = None, keep_hyperparameters: bool = False) -> None:
        """Go on from a file that `save` wrote. See `RuleOptimizer.load`."""
        self._check_ours()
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
        self._read_ratios()  # in case the saved rates are 0
        for commit in commits:
            commit()
