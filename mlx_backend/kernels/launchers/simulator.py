"""Runs the source that MLX would hand to Metal on this machine's CPU. It is not Metal.

It tests a kernel's indexing and arithmetic under Metal's limits. It cannot show that Apple's
compiler accepts the source, and its times mean nothing.
"""

import ctypes
import functools
import re
import threading
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_backend.kernels.dtypes import dtype_name, from_numpy, to_numpy
from mlx_backend.kernels.launchers import compiler
from mlx_backend.kernels.launchers.gpu import Metal, Source
from mlx_backend.kernels.launchers.launcher import KernelError, headers
from refopt.arrays import Array, dtype_named

METAL_BUFFERS = 31
GUARD = 64  # bytes on either side of an output that must stay as they were
UNWRITTEN = 0xFF  # every byte of a new output; as a float of any size, that is a NaN

_one_grid_at_a_time = threading.Lock()


class MetalSimulator(Metal):
    name = "metal-simulator"
    traceable = False

    def define(self, source: Source) -> Any:
        return functools.partial(_simulate, source, super().define(source))


def metal_source(custom_kernel: Any, inputs: list[mx.array], **options: Any) -> str:
    """The whole source for this call. Without Metal, MLX writes it only while exporting."""
    nodes: list[dict[str, Any]] = []
    blanks = [mx.zeros(array.shape, array.dtype) for array in inputs]
    mx.export_function(
        nodes.append, lambda *arrays: custom_kernel(inputs=list(arrays), **options), *blanks
    )
    return next(node for node in nodes if node.get("name") == "CustomKernel")["arguments"][1]


def _simulate(
    source: Source, custom_kernel: Any, inputs: list[mx.array], **options: Any
) -> list[mx.array]:
    text = metal_source(custom_kernel, inputs, **options)
    memory: dict[str, Array] = {}
    for name, array in zip(source.input_names, map(to_numpy, inputs), strict=True):
        memory[name] = array = (
            np.ascontiguousarray(array) if source.ensure_row_contiguous else array
        )
        memory[f"{name}_shape"] = np.array(array.shape, np.int32)
        memory[f"{name}_strides"] = np.array(array.strides, np.int64) // array.itemsize
        memory[f"{name}_ndim"] = np.array([array.ndim], np.int32)
    guarded = []
    outputs = zip(
        source.output_names, options["output_shapes"], options["output_dtypes"], strict=True
    )
    for name, shape, dtype in outputs:
        guarded.append(np.full(np.prod(shape, dtype=int) * dtype.size + 2 * GUARD, UNWRITTEN, "B"))
        memory[name] = guarded[-1][GUARD:-GUARD].view(dtype_named(dtype_name(dtype))).reshape(shape)
    library, names = _compiled(text)
    buffers = (ctypes.c_void_p * len(names))(*(memory[name].ctypes.data for name in names))
    run = compiler.library(headers("simulated_grid")).run
    run.restype = ctypes.c_bool
    with _one_grid_at_a_time:
        if run(library.one_thread, library.exchange_with_lane, buffers, options["grid"][0]):
            raise KernelError(f"{source.name} reads from a lane that takes no part")
    if any(np.any(np.r_[block[:GUARD], block[-GUARD:]] != UNWRITTEN) for block in guarded):
        raise KernelError(f"{source.name} writes outside an output")
    return [from_numpy(memory[name]) for name in source.output_names]


@functools.lru_cache(maxsize=512)
def _compiled(text: str) -> tuple[ctypes.CDLL, list[str]]:
    """The kernel as a function of one thread's position, and the names of its buffers."""
    parameters = re.findall(r"^  (.+)([*&]) (\w+) \[\[buffer\(\d+\)\]\]", text, re.MULTILINE)
    if len(parameters) > METAL_BUFFERS:
        raise KernelError(f"the kernel binds {len(parameters)} buffers; Metal has {METAL_BUFFERS}")
    arguments = [
        f"{'*' * (passing == '&')}({kind}*)buffers[{i}]"
        for i, (kind, passing, _) in enumerate(parameters)
    ]
    (name,) = re.findall(r"\[\[kernel\]\] void (\w+)\(", text)
    caller = f"""
extern "C" void one_thread(void* const* buffers, uint position) {{
  {name}({", ".join(arguments)}, uint3{{position, 0, 0}});
}}"""
    library = compiler.library(headers("metal_stand_in") + text + caller)
    return library, [name for _, _, name in parameters]
