"""Runs a kernel that reads one SEPARATE input over any number of arrays, in few launches."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from mlx_backend.kernels.generator.kernel import Inputs, Kernel
from mlx_backend.kernels.launchers.launcher import SHORTEST_IN_DEVICE_MEMORY, Launcher
from mlx_backend.kernels.self_check import checked_launch
from refopt.arrays import Shape


def in_batches(
    launcher: Launcher, kernel_for: Callable[[mx.Dtype], Kernel], arrays: Sequence[mx.array]
) -> list[mx.array] | None:
    """The one output of each launch, or None if there is no kernel for these arrays.

    Arrays of one dtype and shape keep their order.
    """
    alike = defaultdict(list)
    for array in arrays:
        alike[array.dtype, array.size < SHORTEST_IN_DEVICE_MEMORY].append(array)
    outputs: list[mx.array] = []
    for (dtype, _), members in alike.items():
        if dtype == mx.float64:
            return None
        kernel = kernel_for(dtype)
        capacity = launcher.capacity(kernel) or len(members)
        for start in range(0, len(members), capacity):
            batch = members[start : start + capacity]
            launch = checked_launch(launcher, kernel, [array.shape for array in batch])
            if launch is None:
                return None
            outputs += launch({"a": batch}).values()
    return outputs


def random_members(dtype: mx.Dtype, rng: np.random.Generator, shapes: list[Shape]) -> Inputs:
    """An example of such a kernel's input."""
    return {"a": [mx.array(rng.standard_normal(shape)).astype(dtype) for shape in shapes]}
