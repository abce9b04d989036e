"""Tells a stack of matrices from a convolution, by the module that holds the parameter.

Their shapes can be the same. What is found goes into the settings, and is saved with them.
"""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace

import mlx.nn as nn

import refopt
from mlx_backend.engine.trees import locate
from mlx_backend.state.packing import ParameterInfo
from mlx_backend.state.store import StateStore
from refopt.trees import Tree, naming

# Their weight maps all its other axes to its first.
ONE_MATRIX = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    nn.Bilinear,
)
# The stacks in the layers of mlx-lm, which need not be installed, by the name of the class.
STACKS = {
    "SwitchLinear": ("weight",),
    "MultiLinear": ("weight",),
    "QuantizedSwitchLinear": ("scales", "biases"),
    "QuantizedMultiLinear": ("scales", "biases"),
    "LoRASwitchLinear": ("lora_a", "lora_b"),
}


def undecided(settings: refopt.Optimizer, infos: Iterable[ParameterInfo]) -> list[str]:
    """The paths of the parameters whose step depends on batch axes that are not known."""
    return [
        info.path
        for info in infos
        if len(info.shape) > 2
        and 0 not in info.shape
        and settings.leaves_batch_axes_open(info.group)
        and settings.found_batch_axes.get(info.path) is None
    ]


def decide(store: StateStore, infos: Iterable[ParameterInfo], parameters: Tree) -> None:
    """Find the batch axes of these parameters where they are open, or raise and ask for them."""
    found = {}
    for path in undecided(store.settings, infos):
        with naming(path):
            found[path] = _batch_axes(parameters, path)
    if found:
        store.settings = with_found(store.settings, found)
        if not found.keys().isdisjoint(store.members):
            store.rebuild(store.settings, store.unpacked(), reuse=True)


def with_found(settings: refopt.Optimizer, found: Mapping[str, int | None]) -> refopt.Optimizer:
    """The settings with these batch axes, by path."""
    return replace(
        settings, batch_axes=tuple(sorted({**settings.found_batch_axes, **found}.items()))
    )


def as_saved(settings: refopt.Optimizer, saved: refopt.Checkpoint) -> refopt.Optimizer:
    """The settings under which each saved parameter keeps the batch axes that were left open.

    A run that says nothing of one is from the reference or from version 0.1.0, and flattens it.
    """
    infos = (ParameterInfo(p, s.shape, s.dtype, s.group) for p, s in saved.slots.items())
    theirs = dict.fromkeys(undecided(saved.optimizer, infos), 0) | saved.optimizer.found_batch_axes
    return with_found(settings, {path: axes for path, axes in theirs.items() if axes is not None})


def _batch_axes(parameters: Tree, path: str) -> int:
    holder, key = None, None
    if path:  # or the parameter is the whole tree
        with contextlib.suppress(ValueError):  # it is in a tuple
            holder, key = locate(parameters, path)
    if isinstance(holder, ONE_MATRIX) and key == "weight":
        return 0
    if any(key in STACKS.get(kind.__name__, ()) for kind in type(holder).__mro__):
        return 1
    is_module = isinstance(holder, nn.Module)
    where = f"{type(holder).__name__} is no layer that tells" if is_module else "no module tells"
    raise ValueError(
        f"it has more than two axes, and {where} what they are. Give the optimizer or a Group "
        "batch_axes=1 for a stack of matrices, such as experts, or batch_axes=0 for one matrix "
        "with a row for each index of the first axis, as in a convolution"
    )
