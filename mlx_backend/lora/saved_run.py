"""Saves a run into its folder, and takes it up again from there."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_backend.lora.batches import Place
from mlx_backend.lora.datasets import Examples
from mlx_backend.lora.folder import CHECKPOINT, Folder
from mlx_backend.lora.health import Health
from mlx_backend.lora.settings import FEATURES, Given, Settings
from mlx_backend.optimizers.base import RuleOptimizer
from refopt import RecordError
from refopt.records.files import read_item
from refopt.records.items import from_item
from refopt.trees import flatten

# With another value of one of these, the saved weights, moments or place would mean something else.
FIXED = ["fine_tune_type", "num_layers", "lora_parameters", "optimizer", "seed", "batch_size"]
FIXED += ["grad_accumulation_steps", "mask_prompt", "hf_dataset", *FEATURES]
EXTRA = "refopt lora"


@dataclass
class Progress:
    """All that a checkpoint holds beside the weights, the optimizer and MLX's random state.

    Attributes:
        saved: The iteration of the newest checkpoint, or 0.
        proven: That of the newest one whose weights have since given a good loss, or 0.
    """

    place: Place = field(default_factory=Place.at_start)
    health: Health = field(default_factory=Health)
    iteration: int = 0
    tokens: int = 0
    saved: int = 0
    proven: int = 0


def identity_of(settings: Settings, model_checksum: int, examples: Examples) -> dict[str, Any]:
    """What a resumed run must have in common with the saved one."""
    measured = {"the model's checksum": model_checksum, "the number of examples": len(examples)}
    return {key: getattr(settings, key) for key in FIXED} | measured


@dataclass
class SavedRun:
    """Only the first rank writes, since all ranks have the same weights and the same state."""

    folder: Folder
    model: nn.Module
    optimizer: RuleOptimizer
    settings: Settings
    given: Given
    identity: dict[str, Any]
    data_checksum: int
    has_other_data: bool = False

    @property
    def _writes(self) -> bool:
        return mx.distributed.init().rank() == 0

    def begin(self) -> Progress:
        """The progress of a new run. With `overwrite`, this deletes the old one."""
        for path in self.folder.results() if self._writes and self.settings.overwrite else ():
            path.unlink()
        return Progress()

    def resume(self, iteration: int) -> Progress:
        """Load this checkpoint. The present settings apply, and not the saved ones."""
        path = self.folder.file(CHECKPOINT, iteration)
        try:
            extra = from_item(read_item(path, copy=False)).extra[EXTRA]
        except (RecordError, LookupError, AttributeError) as error:
            raise ValueError(
                f"{path} is no whole checkpoint of this command ({error}). If you delete it, the "
                "run goes on from the one before"
            ) from None
        for key, value in self.identity.items():
            if (saved := extra["identity"][key]) != value:
                raise ValueError(
                    f"cannot resume: {key} was {saved}, and is now {value}. To start a new run "
                    "from these weights, pass --resume-adapter-file and another --adapter-path"
                )
        self.has_other_data = extra["data_checksum"] != self.data_checksum
        own = self.optimizer.load(path, self.model, keep_hyperparameters=True)[EXTRA]["progress"]
        if own["proven"] not in self.folder.iterations(CHECKPOINT):
            own["proven"] = iteration  # it has been proved since, or there is nothing else to keep
        return Progress(**own | {"place": Place(*own["place"]), "health": Health(**own["health"])})

    def save(self, progress: Progress) -> None:
        """Write a checkpoint and then the adapters, which `write_adapters` can make from it."""
        progress.saved = progress.iteration
        if not self._writes:
            return
        own = dataclasses.asdict(progress) | {"place": tuple(progress.place)}
        extra = {"progress": own, "identity": self.identity, "data_checksum": self.data_checksum}
        self.folder.write_config(self.settings, self.given)
        path = self.folder.file(CHECKPOINT, progress.iteration)
        self.optimizer.save(path, self.model, trainable_only=True, extra={EXTRA: extra})
        self.write_adapters(progress)
        self.folder.keep_only_checkpoints(progress.saved, progress.proven)

    def write_adapters(self, progress: Progress) -> None:
        """Write the weights to evaluate, which with `ema` are not those that are being trained."""
        if self._writes:
            with self.optimizer.evaluating(self.model):
                weights = flatten(self.model.trainable_parameters())
            if progress.iteration % self.settings.save_every == 0:
                self.folder.write_adapters(weights, progress.iteration)
            self.folder.write_adapters(weights)

    def prove(self, progress: Progress) -> None:
        """Take note that the newest checkpoint is good, so that the one before it can go."""
        if progress.proven != progress.saved:
            progress.proven = progress.saved
            if self._writes:
                self.folder.keep_only_checkpoints(progress.saved)

    def go_back(self, progress: Progress) -> None:
        """Leave the folder as it was at the last checkpoint that has proved good."""
        if self._writes and progress.proven != progress.saved:
            if progress.proven:
                self.write_adapters(self.resume(progress.proven))
            self.folder.delete_results_after(progress.proven)
