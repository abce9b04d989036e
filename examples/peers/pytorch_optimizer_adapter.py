"""Those of pytorch-optimizer's optimizers that refopt has a rule for."""

from pathlib import Path
from typing import Any

import pytorch_optimizer as library
import torch

from conformance.targets.pytorch import TorchTarget


def adafactor(params: Any, beta_1: float | None = None, **settings: Any) -> Any:
    """The second of its betas is a cap on beta2, which the paper does not have."""
    betas = (beta_1, 1 - 1e-12)
    return library.AdaFactor(params, betas=betas, momentum_dtype=torch.float64, **settings)


def muon(params: Any, **settings: Any) -> Any:
    """Each group must say that it is for Muon, and not for AdamW."""
    groups = params if isinstance(params[0], dict) else [{"params": params}]
    return library.Muon([group | {"use_muon": True} for group in groups], **settings)


classes = {
    "SGD": library.SGDW,
    "AdaDelta": library.AdaDelta,
    "Adamax": library.AdaMax,
    "Lion": library.Lion,
    "Adafactor": adafactor,
    "Muon": muon,
}
target = TorchTarget(
    classes,
    name="pytorch-optimizer",
    declarations=Path(__file__).with_name("pytorch_optimizer.toml"),
    # Its Muon is for matrices alone, and its Adafactor fixes decay_rate for good when it is built.
    without={"Muon": ["any-rank"], "Adafactor": ["groups", "changed-settings"]},
)
