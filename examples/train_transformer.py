"""Trains a small byte-level transformer, to compare dtypes and ways of keeping the state.

The text is the Python language reference that ships with the interpreter, unless you give another.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
from rich.progress import track

import mlx_backend as optim
from refopt.trees import flatten

CONTEXT, BATCH, WIDTH, HEADS = 32, 16, 48, 4
SETUPS: dict[str, tuple[mx.Dtype, dict[str, Any]]] = {
    "float32": (mx.float32, {}),
    "bfloat16": (mx.bfloat16, {}),
    "bfloat16-state": (mx.bfloat16, {"state_dtype": "bfloat16", "rounding": "stochastic"}),
    "int8-state": (mx.bfloat16, {"state_dtype": "int8", "rounding": "stochastic"}),
    "mlx.optimizers": (mx.bfloat16, {}),
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = [nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)]
        self.attend, self.mix = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.rope = optim.RotaryEncoding(
            WIDTH // HEADS, pairing="halves", max_sequence_length=CONTEXT
        )

    def __call__(self, x: mx.array) -> mx.array:
        heads = mx.unflatten(self.attend(self.norms[0](x)), -1, (3 * HEADS, -1)).swapaxes(1, 2)
        q, k, v = mx.split(heads, 3, axis=1)
        y = mx.fast.scaled_dot_product_attention(
            self.rope(q), self.rope(k), v, scale=q.shape[-1] ** -0.5, mask="causal"
        )
        x = x + self.mix(y.swapaxes(1, 2).flatten(2))
        return x + self.down(nn.relu(self.up(self.norms[1](x))))


def loss(model: nn.Module, tokens: mx.array) -> mx.array:
    logits = model(tokens[:, :-1]).astype(mx.float32)
    return nn.losses.cross_entropy(logits, tokens[:, 1:], reduction="mean")


class Result(NamedTuple):
    """The loss on held-out text, a step's time, and the bytes that the model and state take."""

    loss: float
    step_ms: float
    bytes_per_parameter: float


def default_text() -> bytes:
    return "\n".join(topics.values()).encode()


def adamw_for(setup: str, steps: int, model: nn.Module) -> Any:
    dtype, settings = SETUPS[setup]
    model.set_dtype(dtype)
    library: Any = mlx.optimizers if setup == "mlx.optimizers" else optim
    return library.AdamW(optim.cosine_decay(2e-3, steps), bias_correction=True, **settings)


def train(text: bytes, optimizer_for: Callable[[nn.Module], Any], steps: int, seed: int) -> Result:
    alphabet, tokens = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
    passages = np.random.default_rng(0).permutation(
        tokens[: len(tokens) // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    )
    held_out, passages = np.split(passages, [min(512, len(passages) // 10)])
    rng = np.random.default_rng(seed)
    mx.random.seed(seed)
    model = nn.Sequential(
        nn.Embedding(len(alphabet), WIDTH),
        Block(),
        Block(),
        nn.RMSNorm(WIDTH),
        nn.Linear(WIDTH, len(alphabet)),
    )
    optimizer = optimizer_for(model)
    is_ours = isinstance(optimizer, optim.RuleOptimizer)
    state = [model.state, optimizer.state]

    def step(batch: mx.array) -> None:
        optimizer.update(model, nn.value_and_grad(model, loss)(model, batch)[1])

    compiled = mx.compile(step, inputs=state, outputs=state)
    times = []
    for _ in track(range(steps), "training", transient=True):
        batch, start = mx.array(rng.choice(passages, BATCH)), time.perf_counter()
        if is_ours:
            optimizer.plan_step()
        compiled(batch)
        mx.eval(state)
        times.append(time.perf_counter() - start)
    size = sum(x.size for x in flatten(model.parameters()).values())
    held = sum(x.nbytes for x in flatten(state).values())
    if is_ours:
        model.update(optimizer.evaluation_parameters(model))
    # The first steps also trace and compile.
    step_ms = 1000 * float(np.mean(times[len(times) // 10 :]))
    return Result(float(loss(model, mx.array(held_out))), step_ms, held / size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a file of 10 kB or more")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    text = options.text.read_bytes() if options.text else default_text()
    if len(text) < 10_000:
        parser.error("the text must have 10 kB or more")
    for seed in options.seeds:
        for setup in options.setups:
            make = partial(adamw_for, setup, options.steps)
            value, _, size = train(text, make, options.steps, seed)
            print(
                f"seed {seed}  {setup:15} loss {value:.4f}  {size:5.2f} bytes per parameter",
                flush=True,
            )


if __name__ == "__main__":
    main()
