"""The optimizers of torchao that keep their state in 8 bits."""

from pathlib import Path

import torch
from torchao.optim import Adam8bit, AdamW8bit

from conformance.targets.pytorch import TorchTarget

# It would compile its step for every shape. Remove this line to check the compiled code.
torch.compiler.set_stance("force_eager")

target = TorchTarget(
    {"Adam": Adam8bit, "AdamW": AdamW8bit},
    name="torchao",
    declarations=Path(__file__).with_name("torchao.toml"),
    without={"Adam": ["float64"], "AdamW": ["float64"]},  # it computes in float32
)
