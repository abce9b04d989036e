"""What a run shows, in the terminal and to the services that `report_to` names."""

import math
import statistics
import sys
from typing import Any

import mlx.core as mx
from mlx_lm.tuner.callbacks import TrainingCallback
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from mlx_backend.optimizers.base import RuleOptimizer

COLUMNS = ("iter", "loss", "grad norm", "skipped", "rate", "tokens/s", "peak GB")
WIDTH = 10


class Log:
    """Only the first rank shows anything."""

    def __init__(self) -> None:
        is_first = mx.distributed.init().rank() == 0
        plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
        self._console = Console(file=sys.stdout, quiet=not is_first, soft_wrap=True, **plain)
        self.bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self.callback = TrainingCallback()
        self._has_heading = False
        self._begin_report()

    def _begin_report(self) -> None:
        self._losses: list[float] = []
        self._norms: list[float] = []
        self._tokens, self._seconds = 0, 0.0

    def say(self, text: str) -> None:
        """Print a line."""
        self._console.print(text)

    def event(self, iteration: int, text: str) -> None:
        """Print a line in the table."""
        self._row(iteration, f"    {text}")

    def _row(self, *cells: Any) -> None:
        for row in [cells] if self._has_heading else [COLUMNS, cells]:
            self.say("".join(f"{cell:>{WIDTH}}" for cell in row))
        self._has_heading = True

    def note(self, loss: float, tokens: int, seconds: float, grad_norm: float | None) -> None:
        """Count an iteration toward the next report."""
        self._losses.append(loss)
        self._norms += [] if grad_norm is None else [grad_norm]
        self._tokens, self._seconds = self._tokens + tokens, self._seconds + seconds

    def report(self, iteration: int, trained_tokens: int, optimizer: RuleOptimizer) -> None:
        """Show the mean loss and the largest norm since the last report, of the finite ones."""
        loss = statistics.fmean([*filter(math.isfinite, self._losses)] or [math.nan])
        norm = max(filter(math.isfinite, self._norms), default=None)
        skipped, rate = int(optimizer.skipped_steps), float(optimizer.learning_rate)
        speed, peak = self._tokens / self._seconds, mx.get_peak_memory() / 1e9
        shown_norm = "-" if norm is None else f"{norm:.4g}"
        cells = f"{loss:.4f}", shown_norm, skipped, f"{rate:.2e}", f"{speed:,.0f}", f"{peak:.3f}"
        self._row(iteration, *cells)
        self.callback.on_train_loss_report(
            {
                "iteration": iteration,
                "train_loss": loss,
                "learning_rate": rate,
                "iterations_per_second": len(self._losses) / self._seconds,
                "tokens_per_second": speed,
                "trained_tokens": trained_tokens,
                "peak_memory": peak,
                "grad_norm": norm,
                "skipped_steps": skipped,
            }
        )
        self._begin_report()

    def report_validation(self, iteration: int, loss: float, seconds: float) -> None:
        """Show the loss on the validation set before this iteration."""
        self.event(iteration, f"validation loss {loss:.4f}")
        self.callback.on_val_loss_report(
            {"iteration": iteration - 1, "val_loss": loss, "val_time": seconds}
        )
