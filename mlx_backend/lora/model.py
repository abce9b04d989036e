"""Loads the model with mlx-lm, and decides which of its parameters train."""

import zlib
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load

from mlx_backend.lora.settings import Settings
from refopt.trees import flatten
from refopt.validation import choose

SAMPLED = 64  # elements of each parameter, which tell one model from another


def load_model(settings: Settings) -> tuple[nn.Module, Any]:
    """The model and its tokenizer."""
    if settings.model.startswith((".", "/")) and not Path(settings.model).is_dir():
        raise ValueError(f"there is no model in {settings.model}")
    trust = {"trust_remote_code": settings.trust_remote_code}
    return load(settings.model, tokenizer_config=trust, **trust)[:2]


def checksum(model: nn.Module) -> int:
    """It stays the same if the model's folder is moved, and changes for another model."""
    leaves = sorted(flatten(model.parameters()).items())
    samples = [x.flatten()[:SAMPLED].view(mx.uint8) for _, x in leaves]
    return zlib.crc32(np.array(mx.concatenate(samples)).tobytes())


def prepare_for_training(model: nn.Module, settings: Settings) -> None:
    """Freeze the model, and then add adapters to its last layers or unfreeze those."""
    if settings.num_layers > len(model.layers):
        raise ValueError(
            f"num_layers is {settings.num_layers}, but the model has {len(model.layers)}. "
            "Set it to that or less, or to -1 for all layers"
        )
    mx.random.seed(settings.seed)
    model.freeze()
    layers = model.layers[-settings.num_layers :] if settings.num_layers > 0 else model.layers
    if not (lora := settings.lora_parameters):
        for layer in layers:
            layer.unfreeze()
        if any(x.dtype == mx.uint32 for x in flatten(model.trainable_parameters()).values()):
            raise ValueError("quantized weights cannot be trained: use fine_tune_type lora or dora")
        return
    if "keys" in lora:
        _check_keys(model, layers, lora["keys"])
    linear_to_lora_layers(model, settings.num_layers, lora, settings.fine_tune_type == "dora")


def _check_keys(model: nn.Module, layers: list[nn.Module], keys: list[str]) -> None:
    """mlx-lm passes over a key that names no layer, and then trains less than was asked for."""
    inner = {path for layer in layers for path, own in layer.named_modules() if "weight" in own}
    everywhere = {path for path, _ in model.named_modules()}
    if not keys:
        raise ValueError("lora_parameters: keys is empty, so nothing would be trained")
    for key in set(keys) - inner - everywhere:
        longer = [path for path in sorted(inner) if path.endswith(f".{key}")]
        meant = longer[0] if longer else choose("layer in lora_parameters", key, sorted(inner))
        raise ValueError(f"lora_parameters: no layer is called {key!r}. Did you mean {meant}?")


def start_from(model: nn.Module, path: str) -> None:
    """Load trained weights. One that does not train here would be missing from the new adapters."""
    if not Path(path).is_file():
        raise ValueError(f"resume_adapter_file must be a file of weights, and {path} is none")
    try:
        weights: Any = mx.load(path)
        mx.eval(weights)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    trainable = flatten(model.trainable_parameters())
    for name, x in weights.items():
        if name not in trainable or trainable[name].shape != x.shape:
            raise ValueError(
                f"{path} has {name} of shape {x.shape}, which this run does not train. Use the "
                "fine_tune_type, num_layers and lora_parameters that it was made with"
            )
    model.load_weights(list(weights.items()), strict=False)
