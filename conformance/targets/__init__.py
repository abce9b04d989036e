"""Adapters that let an implementation answer requests. Each imports its library when it is used."""

import importlib
import sys

from conformance.targets.own import own_targets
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
    """The variants of a built-in target, or what a file or `module:object` holds."""
    if ":" in name or name.lower().endswith(".py"):
        targets = own_targets(name)
        for target in targets:
            target.require_device(device)
        return targets
    name = choose("target", name, BUILT_IN)
    module, packages = BUILT_IN[name]
    try:
        return importlib.import_module(f"{__name__}.{module}").targets(device)
    except ImportError as error:
        raise CannotRunError(
            f"the target {name} cannot be imported ({error}). Install it: pip install {packages}"
        ) from None
