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


def for_muon(params: Any) -> list[dict[str, Any]]:
    """Each group must say that it is for Muon, and not for AdamW."""
    groups = params if isinstance(params[0], dict) else [{"params": params}]
    return [group | {"use_muon": True} for group in groups]


def muon(params: Any, **settings: Any) -> Any:
    return library.Muon(for_muon(params), **settings)


def normuon(params: Any, row_eps: float = 1e-10, **settings: Any) -> Any:
    """Its eps is that of the rows. The one of the orthogonalization is fixed."""
    return library.NorMuon(for_muon(params), eps=row_eps, **settings)


classes = {
    "SGD": library.SGDW,
    "AdaDelta": library.AdaDelta,
    "Adamax": library.AdaMax,
    "Lion": library.Lion,
    "Adafactor": adafactor,
    "Muon": muon,
    "NorMuon": normuon,
}
target = TorchTarget(
    classes,
    name="pytorch-optimizer",
    declarations=Path(__file__).with_name("pytorch_optimizer.toml"),
    # Its Muons are for matrices alone, and its Adafactor fixes decay_rate when it is built.
    without={
        "Muon": ["any-rank"],
        "NorMuon": ["any-rank"],
        "Adafactor": ["groups", "changed-settings"],
    },
)
