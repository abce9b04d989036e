"""Runs a kernel on the CPU, on the memory of arrays that have been evaluated.

MLX has no custom kernels for a CPU. So the kernel writes into arrays that have just been made for
it, and that nobody else can see until it has run.
"""

import array
import ctypes
import functools
import math
import os
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from mlx_backend.kernels.dtypes import dtype_name
from mlx_backend.kernels.generator.body import body_of
from mlx_backend.kernels.generator.expressions import stored_type
from mlx_backend.kernels.generator.kernel import Inputs, Kernel, Role
from mlx_backend.kernels.generator.program import traced
from mlx_backend.kernels.launchers import compiler
from mlx_backend.kernels.launchers.launcher import (
    Action,
    Launch,
    Launcher,
    headers,
    member_source,
    offset_source,
    output_role,
)
from refopt.arrays import Shape, dtype_named

TILE = 1 << 16  # elements
WORTH_A_THREAD = 1 << 17  # elements; starting one takes as long as stepping about half of these
MOST_THREADS = 8  # memory bandwidth is used up long before a large machine's cores are


@functools.cache
def cores() -> int:
    """How many threads are worth having."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MOST_THREADS)


def private(a: mx.array) -> mx.array:
    """An equal array that shares its memory with no other, once it has been evaluated.

    It is an update of one element, for which MLX takes over the memory of `a` if nothing else
    holds that by then, and copies it otherwise.
    """
    return a.at[(0,) * a.ndim].multiply(1)


class Job(NamedTuple):
    """A launch that has its memory. `words` is the struct of the same name in threads.h."""

    words: array.array
    elements: int
    arrays_in_use: list[mx.array]  # only held, so that their memory outlives the run


class CpuLaunch(Launch):
    def __init__(self, kernel: Kernel, shapes: Sequence[Shape]) -> None:
        super().__init__(kernel, shapes, _rows_per_tile(kernel), len(shapes))
        address = ctypes.cast(compiler.library(source_of(kernel)).tile, ctypes.c_void_p).value
        self._head = array.array("Q", [address or 0, len(shapes)])
        self._separate = {name for name in kernel.operands if kernel.role_of(name) is Role.SEPARATE}
        self._allocators: dict[tuple[str, Any], Callable[[], list[mx.array]]] = {}

    def __call__(self, inputs: Inputs, table: mx.array | None = None) -> Inputs:
        outputs, job = self.prepare(inputs, table)
        running([job], cores())()
        return outputs

    def prepare(
        self, inputs: Inputs, table: mx.array | None, owned: Container[str] = ()
    ) -> tuple[Inputs, Job]:
        """Outputs that will be right once the job has run.

        The inputs named in `owned` are `private` ones, and become their own successors.
        """
        arrays = [self.table if table is None else table]
        outputs: Inputs = {}
        for name in self.kernel.operands:
            arrays += inputs[name] if name in self._separate else [inputs[name]]
        for name in self.outputs:
            if name in self._separate:
                new = outputs[name] = inputs[name] if name in owned else self._new(name, None)
                arrays += new
            else:
                shape = self.output_shape(name, inputs)
                outputs[name] = inputs[name] if name in owned else self._new(name, shape)[0]
                arrays.append(outputs[name])
        words = self._head + array.array("Q", bytes(8 * len(arrays)))
        if _address_finder()(arrays, len(arrays), words.buffer_info()[0] + 8 * len(self._head)):
            return outputs, Job(words, self.elements, arrays)
        return self.prepare(tree_map(_in_row_major_order, inputs), table)

    def _new(self, name: str, shape: Shape | None) -> list[mx.array]:
        if (name, shape) not in self._allocators:
            shapes = self.shapes if shape is None else [shape]
            self._allocators[name, shape] = _allocator(shapes, self.outputs[name].value.dtype)
        return self._allocators[name, shape]()


def running(jobs: list[Job], threads: int) -> Action:
    """One call into C that runs the jobs. No Python runs during it, so no signal is handled."""
    threads = max(1, min(threads, sum(job.elements for job in jobs) // WORTH_A_THREAD))
    addresses = array.array("Q", [job.words.buffer_info()[0] for job in jobs])
    run = functools.partial(_support().run, addresses.tobytes(), len(jobs), threads)
    vars(run)["jobs"] = jobs  # their memory must outlive the call
    return run


class Cpu(Launcher):
    name = "cpu"

    def launch(self, kernel: Kernel, shapes: Sequence[Shape]) -> Launch:
        return CpuLaunch(kernel, shapes)


@functools.lru_cache(maxsize=512)
def source_of(kernel: Kernel) -> str:
    """A function that does one tile. `arrays` holds the inputs, and then the outputs."""
    outputs, pointers = traced(kernel), []

    def point(variable: str, dtype: mx.Dtype, role: Role) -> None:
        index, step = ("member", "members") if role is Role.SEPARATE else ("0", "1")
        address = f"static_cast<{stored_type(dtype)}*>(arrays[{index}]){offset_source(role)}"
        pointers.extend([f"const auto {variable} = {address};", f"arrays += {step};"])

    for name, (role, dtype, *_) in kernel.operands.items():
        point(f"in_{name}", dtype, role)
    for name, (value, _) in outputs.items():
        point(f"out_{name}", value.dtype, output_role(kernel, name))

    def body(whole_rows: bool) -> str:
        return f"{{\nconstexpr bool WHOLE_ROWS = {str(whole_rows).lower()};\n{body_of(kernel)}\n}}"

    rows = body(kernel.whole_rows)
    if not kernel.whole_rows and any(value.passes_needed for value, _ in outputs.values()):
        # Passes along a row are faster if their length is a constant, which it is in most tiles.
        rows = f"if (end_row * WIDTH <= size) {body(True)} else {rows}"
    return f"""{headers("cpu", "common")}
extern "C" void tile(
    const int64_t* entry, int member, int members, int64_t tile, void* const* arrays) {{
{member_source(kernel, _rows_per_tile(kernel))}
{" ".join(pointers)}
{rows}
}}"""


def _rows_per_tile(kernel: Kernel) -> int:
    return max(1, TILE // kernel.width)


def _allocator(shapes: Sequence[Shape], dtype: mx.Dtype) -> Callable[[], list[mx.array]]:
    """A copy of NumPy's zeros has its memory at once, where `mx.zeros` waits for another thread."""
    zeros = np.zeros(max(map(math.prod, shapes)), dtype_named(dtype_name(dtype)))
    sources = [zeros[: math.prod(shape)].reshape(shape) for shape in shapes]
    if dtype == mx.bfloat16:  # NumPy cannot offer it through DLPack, which is quicker
        return lambda: [mx.array(source) for source in sources]
    return lambda: [mx.from_dlpack(source, copy=True) for source in sources]


def _in_row_major_order(a: Any) -> mx.array:
    return a if memoryview(a).c_contiguous else mx.contiguous(a)


@functools.cache
def _support() -> ctypes.CDLL:
    return compiler.library(headers("cpu", "common", "threads", "addresses"))


@functools.cache
def _address_finder() -> Any:
    names = "PyList_GetItem", "PyObject_GetBuffer", "PyBuffer_IsContiguous", "PyBuffer_Release"
    python = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in names]
    kinds = ctypes.c_int, ctypes.c_char_p, ctypes.py_object, ctypes.c_int, ctypes.c_void_p
    find = ctypes.PYFUNCTYPE(*kinds)(("find_addresses", _support()))
    return functools.partial(find, array.array("Q", python).tobytes())
