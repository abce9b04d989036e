"""Finds the layers at the two ends of a model: its embeddings and its output layer."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from refopt import trees
from refopt.trees import BRANCHES, Tree, child_path, children

Layer = nn.Module | str
Modules = dict[str, nn.Module]

EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
LINEARS = (nn.Linear, nn.QuantizedLinear)


def is_vector(path: str, parameter: mx.array) -> bool:
    """Whether at most one axis is longer than 1, or it is the biases of a stack of experts."""
    return sum(length > 1 for length in parameter.shape) < 2 or trees.last_key(path) == "bias"


def is_within(path: str, layers: Iterable[str]) -> bool:
    """Whether the path is one of these, or leads into one."""
    return any(not layer or f"{path}.".startswith(f"{layer}.") for layer in layers)


def outer_layers(model: nn.Module, output: Layer | Sequence[Layer] | None) -> tuple[str, ...]:
    """Their paths. A layer that LoRA has wrapped comes with its adapter."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the layers are found in a Module, got {type(model).__name__}")
    modules = {path: node for path, node in _branches(model) if isinstance(node, nn.Module)}
    embeddings = [path for path, module in modules.items() if isinstance(module, EMBEDDINGS)]
    if output is None:
        outputs = _output_layer(modules, embeddings)
    else:
        given = output if isinstance(output, list | tuple) else [output]
        outputs = [path for layer in given for path in _paths_of(layer, modules)]
    return tuple(_with_adapter(path, modules) for path in (*embeddings, *outputs))


def _branches(node: Tree, path: str = "") -> Iterator[tuple[str, Tree]]:
    """All modules, dicts and lists, in the order in which they were defined."""
    if isinstance(node, BRANCHES):
        yield path, node
        for key, child in children(node):
            yield from _branches(child, child_path(path, key))


def _with_adapter(path: str, modules: Modules) -> str:
    parent = path.rpartition(".")[0]
    return parent if "lora_a" in modules.get(parent, ()) else path


def _paths_of(layer: Any, modules: Modules) -> list[str]:
    if not isinstance(layer, Layer):
        raise TypeError(f"output must be a module or its path, got {layer!r:.60}")
    if isinstance(layer, str):
        leaves = trees.flatten(modules[""].parameters())
        paths = [layer] if layer and any(is_within(path, [layer]) for path in leaves) else []
    else:
        paths = [path for path, module in modules.items() if module is layer]
    if not paths:
        raise ValueError(f"output={layer!r:.60} is no layer of this model")
    return paths


def _output_layer(modules: Modules, embeddings: list[str]) -> list[str]:
    """Its path, or none if an embedding serves as the output layer."""
    model = modules[""]
    inner = [*_repeated_blocks(model), *(_with_adapter(path, modules) for path in embeddings)]
    leaves = trees.flatten(model.parameters()).items()
    loose = [path for path, x in leaves if not (is_vector(path, x) or is_within(path, inner))]
    if embeddings and not loose and not isinstance(model, nn.Sequential):
        return []
    linears = [p for p, m in modules.items() if isinstance(m, LINEARS) and not is_within(p, inner)]
    if isinstance(model, nn.Sequential):
        last = [f"layers.{i}" for i, m in enumerate(model.layers) if _has_parameters(m)][-1:]
        if found := [path for path in linears if [_with_adapter(path, modules)] == last]:
            return found
    vocabularies = {len(modules[path].weight) for path in embeddings}
    heads = [path for path in linears if len(modules[path].weight) in vocabularies]
    if heads and heads == linears[-1:]:
        return heads
    example = linears[-1] if linears else "head"
    raise ValueError(
        f"cannot tell which is the output layer. Name it, as in output={example!r}, "
        "or pass output=[] if the model has none apart from its embedding"
    )


def _has_parameters(layer: Any) -> bool:
    return isinstance(layer, nn.Module) and bool(trees.flatten(layer.parameters()))


def _repeated_blocks(model: nn.Module) -> Iterator[str]:
    """The modules of which a list has several of one class, as a transformer has its layers."""
    for path, node in _branches(model):
        if isinstance(node, list):
            counts = Counter(map(type, node))
            for i, block in enumerate(node):
                is_plain = isinstance(block, (*LINEARS, nn.Sequential))
                is_block = isinstance(block, nn.Module) and not is_plain and "lora_a" not in block
                if is_block and counts[type(block)] > 1:
                    yield child_path(path, i)
