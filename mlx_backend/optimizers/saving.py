"""The methods that save and load a run, for one optimizer and for several."""

import contextlib
from collections.abc import Sequence
from typing import Any

import mlx.nn

import refopt
from mlx_backend.engine.stepper import Stepper
from mlx_backend.kernels import device
from mlx_backend.optimizers import loading, recording
from mlx_backend.optimizers.checkpoints import Part
from mlx_backend.optimizers.hyperparameters import Hyperparameters
from refopt import Checkpoint, RecordError
from refopt.records.files import FilePath, blaming, expanded, read_item
from refopt.records.items import Precision, from_item
from refopt.trees import Tree

Extra = dict[Any, Any]
Saved = Any  # a Checkpoint or, for a MultiOptimizer, a list of them


class _Saves:
    def _run_parts(self) -> list[Part]:
        raise NotImplementedError

    def _as_record(self, run: list[Checkpoint]) -> Saved:
        raise NotImplementedError

    def _as_run(self, record: Saved) -> list[Checkpoint]:
        raise NotImplementedError

    def save(
        self,
        path: FilePath,
        model: Tree = None,
        precision: Precision | None = None,
        *,
        trainable_only: bool = False,
        extra: Extra | None = None,
    ) -> None:
        """Write the run to a file, atomically. If state is sharded, every rank must call this.

        A run that has become NaN replaces no file: that raises ValueError.

        Args:
            model: A Module or a tree of arrays. With it, MLX's random state is saved too.
            precision: Converts the moments, as in `refopt.into_item`. The default keeps every bit.
            trainable_only: Leave out the frozen parameters that were never trained.
            extra: Values of your own, such as the epoch, which `load` returns.
        """
        parts = self._run_parts()
        run = recording.checkpoints(parts, model, trainable_only, extra)

        def write() -> None:
            with blaming(path):
                recording.check_weights_fit(run)
            if model is not None and not isinstance(model, mlx.nn.Module):
                recording.check_has_trained_weights(run)
            if expanded(path).exists() and (culprit := recording.first_nan(run)):
                raise ValueError(f"{path} is not replaced, because {culprit} has become NaN")
            refopt.save(path, self._as_record(run), precision)

        recording.leading(parts).on_first_rank(write)

    def load(self, path: FilePath, model: Tree = None, keep_hyperparameters: bool = False) -> Extra:
        """Go on from a saved run, and return the `extra` that was saved with it.

        If the file does not fit, RecordError, and nothing changes. The saved hyperparameters
        apply, with a warning where they differ from this optimizer's, unless
        `keep_hyperparameters` is set. Clipping and skipping are never switched off.
        """
        parts = self._run_parts()
        with blaming(path):
            run = self._as_run(from_item(read_item(path, copy=False)))
            unused = model is None and run[0].parameters
            note = f"{path} holds a model's weights, which were not loaded: pass the model too"
            return loading.restore(
                parts, run, model, keep_hyperparameters, note if unused else None
            )

    def checkpoint(
        self, model: Tree = None, *, trainable_only: bool = False, extra: Extra | None = None
    ) -> Saved:
        """The run in the form that the reference continues from, and that `save` writes."""
        run = recording.checkpoints(self._run_parts(), model, trainable_only, extra)
        return self._as_record(run)

    def restore(
        self, checkpoint: Saved, model: Tree = None, keep_hyperparameters: bool = False
    ) -> Extra:
        """`load`, from a checkpoint in memory, such as one from `refopt.interop.from_torch`."""
        parts = self._run_parts()
        return loading.restore(parts, self._as_run(checkpoint), model, keep_hyperparameters)


class SavesRun(_Saves):
    """The part of `RuleOptimizer` that saves and loads."""

    _hyperparameters: Hyperparameters
    _stepper: Stepper

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        return device.entered(self._stepper.place)

    def _run_parts(self) -> list[Part]:
        return [Part(self._hyperparameters, self._stepper)]

    def _as_record(self, run: list[Checkpoint]) -> Checkpoint:
        return run[0]

    def _as_run(self, record: Saved) -> list[Checkpoint]:
        return [_checked(record)]


class SavesRuns(_Saves):
    """The part of `MultiOptimizer` that saves and loads."""

    optimizers: Sequence[Any]

    def _read_ratios(self) -> bool:
        raise NotImplementedError

    def _run_parts(self) -> list[Part]:
        if not all(isinstance(optimizer, SavesRun) for optimizer in self.optimizers):
            raise TypeError("save and load need every part to be an optimizer of mlx_backend")
        return [part for optimizer in self.optimizers for part in optimizer._run_parts()]

    def _as_record(self, run: list[Checkpoint]) -> list[Checkpoint]:
        return run

    def _as_run(self, record: Saved) -> list[Checkpoint]:
        if not isinstance(record, list) or len(record) != len(self.optimizers):
            raise RecordError(f"it does not hold the runs of {len(self.optimizers)} optimizers")
        self._read_ratios()  # in case the saved rates are 0
        return [_checked(saved) for saved in record]


def _checked(record: Saved) -> Checkpoint:
    if not isinstance(record, Checkpoint):
        raise RecordError(f"it holds {type(record).__name__}, not Checkpoint")
    return record
