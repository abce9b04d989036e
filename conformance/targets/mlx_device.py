"""Chooses the device for the two MLX targets."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mlx.core as mx

from conformance.targets.target import CannotRunError


def choose_device(device: str | None) -> tuple[mx.Device, str]:
    """The device, and its description. A GPU that is absent is an error and not a CPU."""
    if device not in (None, "cpu", "gpu"):
        raise CannotRunError(f"MLX has the devices cpu and gpu, not {device}")
    chosen = mx.Device(getattr(mx, device)) if device else mx.default_device()
    if chosen == mx.cpu:
        return chosen, "cpu"
    if not mx.is_available(chosen):
        raise CannotRunError("MLX finds no GPU on this machine")
    kind = "Metal" if mx.metal.is_available() else "CUDA"
    return chosen, f"gpu ({kind}, {mx.device_info(chosen)['device_name']})"


def full_products() -> AbstractContextManager[Any]:
    """Some GPUs multiply float32 matrices with 11 bits unless told not to, and that is not float32.

    A user who has set the variable gets what it says.
    """
    told = "MLX_ENABLE_TF32" in os.environ
    return nullcontext() if told else mx.config.scoped_update(MLX_ENABLE_TF32=0)
