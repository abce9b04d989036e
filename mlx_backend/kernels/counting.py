"""Lists the work that Metal would be given, on any machine. Nothing runs, so it is only a count."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_backend.kernels.device import Device, acting_as
from mlx_backend.kernels.launchers.gpu import Metal
from refopt.trees import flatten, with_leaves

VIEWS = {"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims", "Broadcast", "View"}
VIEWS |= {"Split", "Slice", "Transpose", "Depends", "AsStrided", "StopGradient"}


class _UnrunMetal(Metal):
    only_counts = True  # `mx.export_function` would not take the wrapper for transformations


UNRUN_METAL = Device(_UnrunMetal())


class Cost(NamedTuple):
    """How many kernels are dispatched, and how many bytes they read and write."""

    dispatches: int
    bytes_moved: int


def metal_graph(function: Callable[..., Any], *arrays: mx.array) -> list[dict[str, Any]]:
    """The primitives of the graph that `function` builds for Metal, before any fusion."""
    nodes: list[dict[str, Any]] = []
    with acting_as(UNRUN_METAL):
        mx.export_function(nodes.append, function, *arrays)
    return [node for node in nodes if node["type"] == "primitive"]


def cost_of_step(optimizer: Any, xs: list[mx.array]) -> Cost:
    """The cost of a step of a new optimizer on parameters like these, after their first step."""
    with acting_as(UNRUN_METAL):
        optimizer.init(xs)
    packed = dict(dict.items(optimizer.state))  # its real entries, which `mx.compile` takes too
    state = flatten(packed)

    def step(*arrays: mx.array) -> list[mx.array]:
        optimizer.state = with_leaves(packed, dict(zip(state, arrays, strict=False)))
        own = list(arrays[len(state) :])
        new = optimizer.apply_gradients(own[len(xs) :], own[: len(xs)])
        return list(flatten([new, packed]).values())

    gradients = [mx.zeros_like(x) for x in xs]
    return cost_of(metal_graph(step, *state.values(), *xs, *gradients))


def cost_of(graph: list[dict[str, Any]]) -> Cost:
    """`mx.compile` may fuse some of these primitives, so the real cost is at most this."""
    dispatches = moved = 0
    for node in graph:
        if node["name"] not in VIEWS:
            dispatches += len(node["inputs"]) if node["name"] == "Concatenate" else 1
            arrays = {id: (shape, dtype) for id, shape, dtype in node["inputs"] + node["outputs"]}
            moved += sum(math.prod(shape) * dtype.size for shape, dtype in arrays.values())
    return Cost(dispatches, moved)
