"""The loop of a run: when it validates, steps, reports, saves and stops."""

import math
import signal
import time

import mlx.core as mx
import numpy as np

from mlx_backend.lora.batches import Batches
from mlx_backend.lora.datasets import Datasets, ExampleError, Examples
from mlx_backend.lora.folder import ADAPTERS
from mlx_backend.lora.health import FIRST_BATCHES
from mlx_backend.lora.log import Log
from mlx_backend.lora.saved_run import Progress, SavedRun
from mlx_backend.lora.signals import Signals, StoppedError
from mlx_backend.lora.trainer import Loop, Outcome, mean_loss, run_loop


class DivergedError(Exception):
    """The run cannot learn any more. The message says why, and what has been kept."""


class Training:
    """Takes a run from its present progress to its last iteration."""

    def __init__(self, run: SavedRun, progress: Progress, data: Datasets, log: Log) -> None:
        self._run, self._progress, self._data, self._log = run, progress, data, log
        self._model, self._optimizer, self._settings = run.model, run.optimizer, run.settings
        self._signals = Signals()
        self._has_warned_of_length = False

    def run(self) -> None:
        """Train. If this raises StoppedError, the run has been saved."""
        run, progress = self._run, self._progress
        with self._signals, self._log.bar:
            try:
                run_loop(self._loop(), self._model, self._optimizer, self._settings)
            except StoppedError as stop:
                self._save()
                name = signal.Signals(stop.args[0]).name
                self._log.say(f"{name} has stopped the run. Pass --resume to go on.")
                raise
            except ExampleError as error:
                self._save()
                raise ValueError(f"{error}. Mend it, and pass --resume") from None
            except FloatingPointError as error:
                run.go_back(progress)
                raise DivergedError(self._words_for_divergence(error)) from None
            self._save()
            run.prove(progress)

    def _loop(self) -> Loop:
        settings, progress = self._settings, self._progress
        if progress.health.first_loss is None:
            progress.health.first_loss = self._loss_on_first_batches()
        batches = Batches(self._data.train, settings, progress.place)
        task = self._log.bar.add_task("", total=settings.iters, completed=progress.iteration)
        for iteration in range(progress.iteration + 1, settings.iters + 1):
            self._signals.raise_if_received()
            batch = next(batches)
            self._warn_of_length(iteration)
            self._validate(iteration)
            start = time.perf_counter()
            outcome = yield batch
            norm, was_skipped = self._step(iteration, outcome)
            self._log.note(outcome.loss, outcome.tokens, time.perf_counter() - start, norm)
            self._log.bar.advance(task)
            progress.iteration, progress.place = iteration, batches.place()
            progress.tokens += outcome.tokens
            if iteration % settings.steps_per_report == 0 or iteration == settings.iters:
                self._log.report(iteration, progress.tokens, self._optimizer)
            self._judge(outcome, was_skipped)
            if iteration == settings.iters:
                self._judge_result()
            if iteration % settings.save_every == 0:
                self._save()

    def _validate(self, iteration: int) -> None:
        settings, start = self._settings, time.perf_counter()
        is_regular = iteration == 1 or iteration % settings.steps_per_eval == 0
        if not len(self._data.valid) or not (is_regular or iteration == settings.iters):
            return
        generator = np.random.get_state()
        loss = self._mean_loss(self._data.valid, settings.val_batches)
        self._log.report_validation(iteration, loss, time.perf_counter() - start)
        if not is_regular:  # so that a run which is made longer equals one that was long at once
            np.random.set_state(generator)

    def _mean_loss(self, examples: Examples, batches: int) -> float:
        watch = self._signals.raise_if_received
        with self._optimizer.evaluating(self._model):
            return mean_loss(self._model, examples, batches, self._settings, watch)

    def _step(self, iteration: int, outcome: Outcome) -> tuple[float | None, bool]:
        """The norm of the gradients, if a step was due and measured it, and whether it skipped."""
        optimizer = self._optimizer
        if not outcome.tokens:
            cause = (
                f"its prompts fill all of max_seq_length, which is {self._settings.max_seq_length}"
            )
            self._log.event(iteration, f"this batch has nothing to learn from: {cause}")
        if iteration % self._settings.grad_accumulation_steps:
            return None, False
        skipped, scale = int(optimizer.skipped_steps), float(optimizer.loss_scale)
        optimizer.update(self._model, outcome.take_gradients())
        mx.eval(self._model.state, optimizer.state)
        norm = float(optimizer.grad_norm) if optimizer.settings.clipping.measures else None
        if int(optimizer.skipped_steps) == skipped:
            return norm, False
        if (lower := float(optimizer.loss_scale)) < scale and math.isfinite(outcome.loss):
            self._log.event(iteration, f"step skipped, and the loss scale lowered to {lower:g}")
            return norm, False  # that is how the scale is found
        self._log.event(iteration, f"step skipped, because the norm of its gradient is {norm:.3g}")
        return norm, True

    def _judge(self, outcome: Outcome, was_skipped: bool) -> None:
        settings, progress, health = self._settings, self._progress, self._progress.health
        if outcome.tokens:  # a batch without any says nothing of the weights
            health.note(settings, outcome.loss, was_skipped)
            if not health.trouble:
                self._run.prove(progress)
        if health.has_diverged(settings):
            raise FloatingPointError(
                "most of its latest iterations had gradients that were not finite, or a loss above "
                f"max_loss, which is {health.ceiling(settings):.3g}. "
                f"The last loss was {outcome.loss:.3g}"
            )

    def _judge_result(self) -> None:
        """No further iteration will show what the last steps have done."""
        if not int(self._optimizer.step):
            raise FloatingPointError("every one of its steps was skipped")
        health, loss = self._progress.health, self._loss_on_first_batches()
        if math.isfinite(health.first_loss or 0) and not health.admits(self._settings, loss):
            raise FloatingPointError(
                f"its loss has gone from {health.first_loss:.3g} to {loss:.3g}, "
                f"and max_loss is {health.ceiling(self._settings):.3g}"
            )

    def _loss_on_first_batches(self) -> float:
        generator = np.random.get_state()
        np.random.seed(self._settings.seed)
        loss = self._mean_loss(self._data.train, FIRST_BATCHES)
        np.random.set_state(generator)
        return loss

    def _save(self) -> None:
        if (iteration := self._progress.iteration) != self._progress.saved:
            self._run.save(self._progress)
            self._log.event(iteration, f"saved {self._run.folder.file(ADAPTERS)} and a checkpoint")

    def _warn_of_length(self, iteration: int) -> None:
        if self._data.train.too_long and not self._has_warned_of_length:
            self._has_warned_of_length, limit = True, self._settings.max_seq_length
            self._log.event(iteration, f"some examples are cut off at max_seq_length, {limit}")

    def _words_for_divergence(self, cause: Exception) -> str:
        progress = self._progress
        rate = "rate in lr_schedule" if self._settings.lr_schedule else "learning_rate"
        kept = (
            f"{self._run.folder.path} keeps the last good checkpoint and its adapters, from "
            f"iteration {progress.proven}. To go on from there, pass --resume with"
            if progress.proven
            else "No good checkpoint had been saved yet. Try again with"
        )
        return (
            f"the run has diverged at iteration {progress.iteration}: {cause}. "
            f"{kept} a lower {rate}, or with max_grad_norm in optimizer_config"
        )
