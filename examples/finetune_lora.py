"""Fine-tunes a language model with LoRA through mlx-lm's own `train`, with clipping and resuming.

Run it again with the same --out, and it goes on from its last checkpoint.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.optimizers
import numpy as np
from mlx_lm import load
from mlx_lm.tuner import trainer
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlx_backend as optim

FACTS = {
    "What does refopt check?": "It holds optimizers to golden records.",
    "What is a dialect?": "One library's switches and defaults for a rule.",
    "What is a residual?": "The bits that rounding took off a 16-bit parameter.",
    "What is a twiddle?": "A point on the unit circle inside an FFT.",
}


class Checkpointer:
    """mlx-lm saves no optimizer state. This callback saves it together with the adapters."""

    def __init__(self, optimizer: Any, model: Any, path: Path) -> None:
        self.optimizer, self.model, self.path = optimizer, model, path
        self.losses: list[float] = []

    def on_train_loss_report(self, report: dict[str, Any]) -> None:
        self.losses.append(report["train_loss"])
        if isinstance(self.optimizer, optim.RuleOptimizer):
            self.optimizer.save(self.path, self.model, trainable_only=True)

    def on_val_loss_report(self, report: dict[str, Any]) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=40, help="in all, over every run")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("out/lora"))
    parser.add_argument("--mlx", action="store_true", help="use mlx.optimizers, for comparison")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    mx.random.seed(0)
    model, tokenizer = load(options.model)[:2]
    if mx.default_device() == mx.cpu:
        model.set_dtype(mx.float32)  # a CPU has no fast 16-bit matrix product
    model.freeze()
    linear_to_lora_layers(model, options.layers, {"rank": 8, "scale": 20.0, "dropout": 0.0})
    optimizer: Any = (
        mlx.optimizers.AdamW(2e-4, bias_correction=True)
        if options.mlx
        else optim.AdamW(2e-4, max_grad_norm=1.0)
    )
    checkpointer, done = Checkpointer(optimizer, model, options.out / "run.cbor"), 0
    if checkpointer.path.exists() and not options.mlx:
        optimizer.load(checkpointer.path, model)
        done = int(optimizer.step + optimizer.skipped_steps)
        print(f"Resuming after step {done}")
    if done >= options.steps:
        return

    def batches(**arguments: Any) -> Iterator[Any]:
        np.random.seed(0)
        return itertools.islice(trainer.iterate_batches(**arguments), done, None)

    traces = 0

    def loss(*arguments: Any) -> Any:
        nonlocal traces
        traces += 1  # inside a compiled step, Python runs only while it is traced
        return trainer.default_loss(*arguments)

    examples = [
        (tokenizer.encode(f"Q: {question}\nA: {answer}"), 0) for question, answer in FACTS.items()
    ]
    settings = trainer.TrainingArgs(
        batch_size=1,
        iters=options.steps - done,
        steps_per_report=len(examples),
        adapter_file=str(options.out / "adapters.safetensors"),
    )
    trainer.train(
        model,
        optimizer,
        examples,
        None,
        settings,
        loss=loss,
        iterate_batches=batches,
        training_callback=checkpointer,
    )
    print(
        f"loss {checkpointer.losses[0]:.4f} to {checkpointer.losses[-1]:.4f}; "
        f"the step was compiled {traces} times; kernels: {getattr(optimizer, 'kernels', None)}"
    )


if __name__ == "__main__":
    main()
