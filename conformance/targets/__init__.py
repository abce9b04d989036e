"""Adapters that let an implementation answer requests. Each imports its library when it is used."""

import importlib
import sys
from pathlib import Path

from conformance.targets.target import CannotRunError, Target
from refopt.validation import choose

# For each name: its module here, and what to install for it.
BUILT_IN = {
    "mlx_backend": ("backend", '"mlx[cpu]"' if sys.platform == "linux" else "mlx"),
    "refopt": ("reference", ""),
    "torch": ("pytorch", "torch"),
    "optax": ("optax", "optax"),
    "keras": ("keras", "keras jax"),
    "geoopt": ("geoopt", "geoopt"),
    "mlx.optimizers": ("mlx_optimizers", '"mlx[cpu]"' if sys.platform == "linux" else "mlx"),
}


def open_targets(name: str, device: str | None = None) -> list[Target]:
    """The variants of a built-in target, or what `module:object` names."""
    if ":" in name:
        return _from_module(name, device)
    name = choose("target", name, BUILT_IN)
    module, packages = BUILT_IN[name]
    try:
        return importlib.import_module(f"{__name__}.{module}").targets(device)
    except ImportError as error:
        raise CannotRunError(
            f"the target {name} cannot be imported ({error}). Install it: pip install {packages}"
        ) from None


def _from_module(name: str, device: str | None) -> list[Target]:
    module, _, attribute = name.partition(":")
    sys.path.insert(0, str(Path.cwd()))
    try:
        found = getattr(importlib.import_module(module.removesuffix(".py")), attribute)
    except Exception as error:
        raise CannotRunError(f"cannot load {name}: {type(error).__name__}: {error}") from None
    if isinstance(found, type) and issubclass(found, Target):
        found = found()
    targets = list(found) if isinstance(found, list | tuple) else [found]
    if not all(isinstance(target, Target) for target in targets):
        raise CannotRunError(
            f"{name} is no Target. Wrap an optimizer class in TorchTarget or MLXTarget"
        )
    for target in targets:
        target.require_device(device)
    return targets
