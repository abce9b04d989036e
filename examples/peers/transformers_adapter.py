"""The Adafactor of transformers, and the rotary encoding of its Llama."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.llama import modeling_llama as llama

from conformance.protocol.case import Reply, Request
from conformance.targets.pytorch import TorchTarget, to_numpy
from conformance.targets.target import Target

DECLARATIONS = Path(__file__).with_name("transformers.toml")
SCALINGS = ["linear", "llama3", "yarn", "longrope", "dynamic", "proportional"]


@functools.wraps(transformers.Adafactor, updated=())
def adafactor(params: Any, lr: float, relative_step: bool, **settings: Any) -> Any:
    """With relative steps it chooses the rate itself, and refuses to be given one."""
    rate = None if relative_step else lr
    return transformers.Adafactor(params, rate, relative_step=relative_step, **settings)


class LlamaRope(Target):
    name = "transformers (Llama)"
    declarations = DECLARATIONS
    # In bfloat16 it rounds each product, which no precision declares.
    supports = {  # noqa: RUF012
        "Rotary": ["float32", "offset-per-row", "positions", *SCALINGS]
    }

    def run(self, request: Request) -> Reply:
        x, offset = request["arguments"]["x"], request["arguments"]["offset"]
        config = llama.LlamaConfig(**request["settings"]["config"])
        steps = request["arguments"].get("positions", np.arange(x.shape[-2]))
        positions = torch.from_numpy(offset.reshape(-1, 1) + steps)
        # Its layout is (batch, head, position, channel), and it turns all the channels it is given.
        heads = x.reshape(len(x) if x.ndim > 2 else 1, -1, *x.shape[-2:]).astype(np.float32)
        q = torch.from_numpy(heads).to(getattr(torch, x.dtype.name))
        part = q[..., : config.head_dim]
        cos, sin = llama.LlamaRotaryEmbedding(config)(part, positions)
        part[...] = llama.apply_rotary_pos_emb(part, part, cos, sin)[0]
        return {"results": {"0": to_numpy(q).reshape(x.shape)}}


target = [
    TorchTarget(
        {"Adafactor": adafactor},
        name="transformers (Adafactor)",
        declarations=DECLARATIONS,
        without={"Adafactor": ["warmup_init"]},  # it needs relative steps
    ),
    LlamaRope(),
]
