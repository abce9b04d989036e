"""The optimizers that timm implements itself."""

import importlib.metadata
import importlib.util
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from conformance.targets.pytorch import TorchTarget

# `import timm` needs torchvision. The optimizers do not, so their folder is imported by itself.
folder = Path(str(importlib.metadata.distribution("timm").locate_file("timm/optim")))
sys.modules["timm_optim"] = package = importlib.util.module_from_spec(
    ModuleSpec("timm_optim", None)
)
package.__path__ = [str(folder)]


def optimizer(module: str, name: str) -> Any:
    return getattr(import_module(f"timm_optim.{module}"), name)


def muon(
    params: Any,
    lr: float,
    momentum: float,
    weight_decay: float,
    nesterov: bool,
    ns_steps: int,
    ns_coefficients: Any,
    eps: float,
) -> Any:
    """Left to itself, it gives small or narrow matrices to AdamW."""
    groups = params if isinstance(params[0], dict) else [{"params": params}]
    return optimizer("muon", "Muon")(
        [group | {"use_muon": True} for group in groups],
        lr,
        weight_decay,
        momentum,
        nesterov,
        ns_steps,
        ns_coefficients,
        eps,
    )


def adafactor(
    params: Any,
    lr: float = 0.01,
    relative_step: bool = True,
    beta_1: float | None = None,
    **settings: Any,
) -> Any:
    """It takes relative steps if it has no rate, and by default factors only large matrices."""
    rate, betas = None if relative_step else lr, None if beta_1 is None else (beta_1,)
    return optimizer("adafactor", "Adafactor")(
        params, rate, betas=betas, min_dim_size_to_factor=0, **settings
    )


classes = {
    "SGD": optimizer("sgdw", "SGDW"),
    "RMSprop": optimizer("rmsprop_tf", "RMSpropTF"),
    "AdamW": optimizer("adamw", "AdamWLegacy"),
    "Lion": optimizer("lion", "Lion"),
    "Adafactor": adafactor,
    "Muon": muon,
}
target = TorchTarget(
    classes,
    name="timm",
    declarations=Path(__file__).with_name("timm.toml"),
    without={"Adafactor": ["any-rank"]},  # it factors a convolution by its first two axes
)
