"""Runs a kernel over any number of arrays, in few launches."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from mlx_backend.kernels.generator.kernel import Inputs, Kernel
from mlx_backend.kernels.launchers.launcher import SHORTEST_IN_DEVICE_MEMORY, Launch, Launcher
from mlx_backend.kernels.self_check import checked_launch
from refopt.arrays import Shape


def launches(
    launcher: Launcher, kernel_for: Callable[[mx.Dtype], Kernel], arrays: Sequence[mx.array]
) -> list[tuple[Launch, list[int]]] | None:
    """Each launch with the positions of its members, or None if there is no kernel for these.

    Arrays of one dtype and shape keep their order.
    """
    alike = defaultdict(list)
    for position, array in enumerate(arrays):
        alike[array.dtype, array.size < SHORTEST_IN_DEVICE_MEMORY].append(position)
    found = []
    for (dtype, _), members in alike.items():
        if dtype == mx.float64:
            return None
        kernel = kernel_for(dtype)
        capacity = launcher.capacity(kernel) or len(members)
        for start in range(0, len(members), capacity):
            batch = members[start : start + capacity]
            launch = checked_launch(launcher, kernel, [arrays[i].shape for i in batch])
            if launch is None:
                return None
            found.append((launch, batch))
    return found


def in_batches(
    launcher: Launcher, kernel_for: Callable[[mx.Dtype], Kernel], arrays: Sequence[mx.array]
) -> list[mx.array] | None:
    """The one output of each launch of a kernel whose one input is "a", or None as above."""
    if (found := launches(launcher, kernel_for, arrays)) is None:
        return None
    return [a for launch, own in found for a in launch({"a": [arrays[i] for i in own]}).values()]


def random_members(dtype: mx.Dtype, rng: np.random.Generator, shapes: list[Shape]) -> Inputs:
    """An example of such a kernel's input."""
    return {"a": [mx.array(rng.standard_normal(shape)).astype(dtype) for shape in shapes]}
