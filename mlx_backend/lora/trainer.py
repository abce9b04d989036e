"""Has mlx-lm's trainer compute the gradients for a loop of ours.

Its own loop starts at iteration 1, keeps accumulated gradients where nothing can save them, and
overwrites files. So it is asked for one endless series of single batches. It is given a stand-in
for an optimizer, which only collects the gradients, and what it prints is dropped.
"""

import contextlib
import io
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.tuner import trainer

from mlx_backend.engine.trees import Pairs, shaped_like
from mlx_backend.lora.batches import Batch
from mlx_backend.lora.datasets import Examples
from mlx_backend.lora.settings import Settings
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.state.accumulated import ACCUMULATED
from mlx_backend.state.loss_scale import LOSS_SCALING
from refopt.trees import Tree


class Outcome(NamedTuple):
    """What one batch has given. `take_gradients` hands over the only reference to them."""

    loss: float
    tokens: int
    take_gradients: Callable[[], Tree]


Loop = Generator[Batch, Outcome, None]


class _Collector(trainer.TrainingCallback):
    """The trainer's optimizer, its loss and its callback. Its compiled step captures `state`."""

    def __init__(self, model: nn.Module, optimizer: RuleOptimizer, accumulates: bool) -> None:
        self._optimizer, self._accumulates = optimizer, accumulates
        self.learning_rate = mx.array(0.0)
        self._tree = tree_map(lambda _: mx.array(0), model.trainable_parameters())
        # A compiled function puts its results in the places of arrays, so it needs some there.
        self._blanks = [] if accumulates else Pairs(self._tree, None).gs
        self.state: dict[str, Any] = {"gradients": list(self._blanks)}
        if accumulates or LOSS_SCALING in optimizer.state:
            self.state["optimizer"] = optimizer.state
        self._tokens_so_far = 0

    def loss(self, model: nn.Module, *batch: mx.array) -> tuple[mx.array, mx.array]:
        loss, tokens = trainer.default_loss(model, *batch)
        self._has_tokens = tokens > 0
        return self._optimizer.scale_loss(loss), tokens

    def update(self, model: nn.Module, gradients: Tree) -> None:
        if self._accumulates:
            # A batch without tokens has NaN for a gradient, and by now so have all other ranks.
            weight = mx.distributed.all_min(self._has_tokens.astype(mx.float32))
            self._optimizer.accumulate(gradients, weight)
        else:
            self.state["gradients"] = Pairs(self._tree, gradients).xs

    def on_train_loss_report(self, report: dict[str, Any]) -> None:
        tokens = report["trained_tokens"] - self._tokens_so_far
        self._tokens_so_far += tokens
        self.outcome = Outcome(report["train_loss"], tokens, self._take)

    def _take(self) -> Tree:
        if self._accumulates:
            is_empty = not self._optimizer.state[ACCUMULATED]["weight"]
            mean = self._optimizer.pop_accumulated()
            return tree_map(lambda g: g * mx.nan, mean) if is_empty else mean  # to be skipped
        gradients, self.state["gradients"] = self.state["gradients"], list(self._blanks)
        return shaped_like(self._tree, iter(gradients))


class _LoopHasEndedError(Exception):
    """Leaves the trainer before it writes its own adapters."""


class _Dropped(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


def run_loop(loop: Loop, model: nn.Module, optimizer: RuleOptimizer, settings: Settings) -> None:
    """Answer each batch that the loop yields with its outcome."""
    collector = _Collector(model, optimizer, settings.grad_accumulation_steps > 1)
    threshold = settings.clear_cache_threshold

    def batches(**_: Any) -> Iterator[Batch]:
        with contextlib.suppress(StopIteration):
            batch = next(loop)
            while True:
                yield batch
                shape, batch = batch[0].shape, loop.send(collector.outcome)
                # A batch of the same shape needs just the buffers that MLX has kept.
                if threshold is None and batch[0].shape != shape:
                    mx.clear_cache()
        raise _LoopHasEndedError

    arguments = trainer.TrainingArgs(
        iters=sys.maxsize - 1,
        steps_per_report=1,
        steps_per_save=sys.maxsize,
        grad_checkpoint=settings.grad_checkpoint,
        clear_cache_threshold=sys.maxsize if threshold is None else threshold,
    )
    with contextlib.redirect_stdout(_Dropped()), contextlib.suppress(_LoopHasEndedError):
        trainer.train(model, collector, None, None, arguments, collector.loss, batches, collector)


def mean_loss(
    model: nn.Module,
    examples: Examples,
    batches: int,
    settings: Settings,
    after_batch: Callable[[], object] | None = None,
) -> float:
    """The loss per token over this many batches, or with -1 over all."""

    def loss(*arguments: Any) -> tuple[mx.array, mx.array]:
        value, tokens = trainer.default_loss(*arguments)
        return mx.where(tokens > 0, value, 0), tokens  # or one such batch would make the mean NaN

    try:
        with contextlib.redirect_stdout(_Dropped()):
            return trainer.evaluate(
                *(model, examples, settings.batch_size, batches, settings.max_seq_length, loss),
                clear_cache_threshold=settings.clear_cache_threshold or 0,
                progress_callback=after_batch,
            )
    finally:
        model.train()
