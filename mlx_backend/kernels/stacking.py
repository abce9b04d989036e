"""Stacks arrays of one shape. On a GPU, a concatenation is a dispatch for each array."""

import functools
from collections.abc import Sequence

import mlx.core as mx

from mlx_backend.kernels import device
from mlx_backend.kernels.batches import in_batches, random_members
from mlx_backend.kernels.generator.kernel import ELEMENTWISE_WIDTH, Kernel, Operand, Role


def stacked(arrays: Sequence[mx.array]) -> mx.array:
    """`mx.stack`, with a dispatch for as many arrays as a kernel can read."""
    here, shape = device.current(), (len(arrays), *arrays[0].shape)
    launcher = None if here.is_cpu else here.launcher_for(list(arrays))
    if len({array.dtype for array in arrays}) == 1 and launcher:
        arrays = in_batches(launcher, _copy_kernel, arrays) or arrays
    return (mx.concatenate if arrays[0].ndim else mx.stack)(list(arrays)).reshape(shape)


@functools.cache
def _copy_kernel(dtype: mx.Dtype) -> Kernel:
    return Kernel(
        "stack",
        lambda inputs, _: {"stack": inputs["a"]},
        {"a": Operand(Role.SEPARATE, dtype)},
        ELEMENTWISE_WIDTH,
        functools.partial(random_members, dtype),
    )
