"""Moves running means toward new values. Small arrays share a launch."""

import functools

import mlx.core as mx
import numpy as np

from mlx_backend.kernels import device
from mlx_backend.kernels.batches import launches, random_members
from mlx_backend.kernels.generator.kernel import ELEMENTWISE_WIDTH, Inputs, Kernel, Operand, Role
from mlx_backend.kernels.workarounds import fusion_barrier
from refopt.arrays import Shape

# A larger array is worth a dispatch of its own, in which MLX can also reuse the old mean's memory.
LARGEST_SHARED = 1 << 18


def moved(
    mean: mx.array, a: mx.array, share: mx.array, has_begun: mx.array, counts: mx.array
) -> mx.array:
    """The mean after a value that has this share of all weight.

    Unless it `has_begun`, the old mean may hold anything. So may a value, unless it `counts`.
    """
    old = mx.where(has_begun, mean, 0)
    return mx.where(counts, old + share * (a.astype(mean.dtype) - old), old)


_moved_as_graph = mx.compile(moved)


def all_moved(
    means: list[mx.array], arrays: list[mx.array], share: mx.array, has_begun: mx.array
) -> list[mx.array]:
    """`moved` for each pair."""
    scalars = {"share": share, "has_begun": has_begun, "counts": share != 0}
    scalars = {name: fusion_barrier(value) for name, value in scalars.items()}
    small = [i for i, a in enumerate(arrays) if 0 < a.size <= LARGEST_SHARED and _has_kernel(a)]
    here, new = device.current(), dict[int, mx.array]()
    launcher = here.launcher_for([*means, *arrays, *scalars.values()]) if small else None
    batches = launcher and launches(launcher, _kernel, [arrays[i] for i in small])
    for launch, members in batches or ():
        own = [small[member] for member in members]
        inputs = {"mean": [means[i] for i in own], "a": [arrays[i] for i in own]}
        new.update(zip(own, launch(inputs | scalars)["mean"], strict=True))
    return [
        new[i] if i in new else _moved_as_graph(mean, a, *scalars.values())
        for i, (mean, a) in enumerate(zip(means, arrays, strict=True))
    ]


def _has_kernel(a: mx.array) -> bool:
    return a.dtype in (mx.float32, mx.bfloat16, mx.float16)


@functools.cache
def _kernel(dtype: mx.Dtype) -> Kernel:
    def example(rng: np.random.Generator, shapes: list[Shape]) -> Inputs:
        means = random_members(mx.float32, rng, shapes)["a"]
        scalars = {"share": mx.array(0.3), "has_begun": mx.array(True), "counts": mx.array(True)}
        return {"mean": means, **random_members(dtype, rng, shapes), **scalars}

    operands = {
        "mean": Operand(Role.SEPARATE, mx.float32),
        "a": Operand(Role.SEPARATE, dtype),
        "share": Operand(Role.TABLE, mx.float32),
        "has_begun": Operand(Role.TABLE, mx.bool_),
        "counts": Operand(Role.TABLE, mx.bool_),
    }
    return Kernel(
        "mean", lambda inputs, _: {"mean": moved(**inputs)}, operands, ELEMENTWISE_WIDTH, example
    )
