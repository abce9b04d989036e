"""Adding one micro-batch in float32, beside the `tree_map` that MLX's users write for that."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

import mlx_backend
from benchmarks.timing import Comparison, Contender
from refopt.arrays import Array, Shape


def _contender(shapes: list[Shape], is_ours: bool, compiled: bool) -> Contender:
    mx.random.seed(0)
    layers = [{"weight": mx.random.normal(shape).astype(mx.bfloat16)} for shape in shapes]
    gradients, optimizer = {"layers": layers}, mlx_backend.SGD(1.0)
    by_hand: dict[str, Any] = {"sum": tree_map(lambda g: mx.zeros(g.shape), gradients), "count": 0}
    state = optimizer.state if is_ours else by_hand["sum"]

    def add_by_hand(gradients: Any) -> None:
        state.update(tree_map(lambda total, g: total + g.astype(mx.float32), state, gradients))

    add: Any = optimizer.accumulate if is_ours else add_by_hand
    add = mx.compile(add, inputs=state, outputs=state) if compiled else add
    mx.eval(gradients, state)

    def step() -> None:
        add(gradients)
        by_hand["count"] += 1
        mx.eval(state)

    def mean() -> Array:
        tree = optimizer.pop_accumulated() if is_ours else state
        return np.array(tree["layers"][0]["weight"]) / (1 if is_ours else by_hand["count"])

    return Contender(step, mean)


def accumulation(workloads: dict[str, list[Shape]]) -> Iterator[Comparison]:
    """The gradients are bfloat16."""
    for name in ("large", "small", "tiny", "lora"):
        contenders: dict[str, Any] = {
            "ours": partial(_contender, workloads[name], True, False),
            "ours compiled": partial(_contender, workloads[name], True, True),
            "by hand": partial(_contender, workloads[name], False, False),
            "by hand compiled": partial(_contender, workloads[name], False, True),
        }
        yield Comparison("accumulation", f"accumulate {name}", contenders)
