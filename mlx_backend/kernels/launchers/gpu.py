"""Runs a kernel through `mx.fast.metal_kernel` or `mx.fast.cuda_kernel`, as a node of the graph."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_backend.kernels.generator.body import body_of
from mlx_backend.kernels.generator.kernel import Inputs, Kernel, Role
from mlx_backend.kernels.generator.program import buffer_name, traced
from mlx_backend.kernels.launchers.launcher import (
    TAG,
    Launch,
    Launcher,
    headers,
    member_source,
    offset_source,
)
from mlx_backend.kernels.launchers.transformations import Function, transformed_as
from mlx_backend.kernels.workarounds import cut
from refopt.arrays import Shape

GROUP = 32  # threads that run in step, and so share a tile
THREADGROUP = 128  # few enough for a kernel that needs many registers
ELEMENTS_PER_THREAD = 8  # each thread works out the scalars, so it should have several elements
COLUMNS_PER_LANE = 4  # each lane works out the row's values, so it should have several columns


class Source(NamedTuple):
    """The arguments of MLX's call that defines a custom kernel."""

    name: str
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    source: str
    header: str
    ensure_row_contiguous: bool


class Gpu(Launcher):
    """What Metal and CUDA share.

    Attributes:
        header: The name of the device's file in `headers`.
        thread_index: Source for the number of a thread in the grid.
    """

    traceable = True
    header: str
    thread_index: str

    def slots(self, kernel: Kernel, members: int) -> int:
        # Two sources serve every number of members.
        return 1 if members == 1 else self.capacity(kernel) or self.buffers or members

    def launch(self, kernel: Kernel, shapes: Sequence[Shape]) -> Launch:
        return GpuLaunch(self, kernel, shapes)

    def define(self, source: Source) -> Callable[..., list[mx.array]]:
        """MLX's custom kernel with this source."""
        raise NotImplementedError


class Metal(Gpu):
    name = header = "metal"
    buffers = 31
    thread_index = "thread_position_in_grid.x"

    def define(self, source: Source) -> Any:
        return mx.fast.metal_kernel(*source)


class Cuda(Gpu):
    name = header = "cuda"
    buffers = 63  # it allows more, but each takes a case in every kernel's source
    thread_index = "blockIdx.x * blockDim.x + threadIdx.x"

    def define(self, source: Source) -> Any:
        return mx.fast.cuda_kernel(*source)


class GpuLaunch(Launch):
    """Its outputs are always packed. Those that succeed SEPARATE inputs are then cut into views."""

    def __init__(self, launcher: Gpu, kernel: Kernel, shapes: Sequence[Shape]) -> None:
        self._slots = launcher.slots(kernel, len(shapes))
        super().__init__(kernel, shapes, _rows_per_tile(kernel), self._slots)
        self._launcher = launcher
        self._custom_kernel = _defined(launcher, kernel, self._slots)
        self._stackable = all(shape and shape[1:] == shapes[0][1:] for shape in shapes)

    def __call__(self, inputs: Inputs, table: mx.array | None = None) -> Inputs:
        arrays = [self.table if table is None else table]
        for name, operand in self.kernel.operands.items():
            arrays += inputs[name] if operand.role is Role.SEPARATE else [inputs[name]]
        shapes = [self._packed_shape(name, inputs) for name in self.outputs]
        run: Function = functools.partial(self._dispatch, shapes)
        if not self._launcher.only_counts:
            run = transformed_as(run, functools.partial(self._as_graph, shapes))
        return {
            name: self._separated(packed) if self.kernel.role_of(name) is Role.SEPARATE else packed
            for name, packed in zip(self.outputs, run(*arrays), strict=True)
        }

    def _inputs(self, arrays: Sequence[mx.array]) -> Inputs:
        rest = iter(arrays)
        return {
            name: [next(rest) for _ in self.shapes] if role is Role.SEPARATE else next(rest)
            for name, (role, *_) in self.kernel.operands.items()
        }

    def _dispatch(self, shapes: list[Shape], table: mx.array, *arrays: mx.array) -> list[mx.array]:
        buffers = [table]
        for given in self._inputs(arrays).values():
            spare = self._slots - len(self.shapes)
            buffers += given + given[:1] * spare if isinstance(given, list) else [given]
        assert len(buffers) + len(shapes) <= (self._launcher.buffers or 0)  # MLX does not check
        return self._custom_kernel(
            # Metal would pass a 0-d array as a reference and not as a pointer.
            inputs=[buffer if buffer.ndim else buffer.reshape(1) for buffer in buffers],
            output_shapes=shapes,
            output_dtypes=[output.value.dtype for output in self.outputs.values()],
            grid=(self.tiles * GROUP, 1, 1),
            threadgroup=(THREADGROUP, 1, 1),
        )

    def _as_graph(self, shapes: list[Shape], table: mx.array, *arrays: mx.array) -> list[mx.array]:
        flat = self.kernel.as_graph(self.shapes, self._inputs(arrays), table[:, TAG])
        return [output.reshape(shape) for output, shape in zip(flat.values(), shapes, strict=True)]

    def _packed_shape(self, name: str, inputs: Inputs) -> Shape:
        if self.kernel.role_of(name) is Role.SEPARATE and self._stackable:
            return (sum(shape[0] for shape in self.shapes), *self.shapes[0][1:])
        return self.output_shape(name, inputs)

    def _separated(self, packed: mx.array) -> list[mx.array]:
        if self._stackable:
            return cut(packed, [shape[0] for shape in self.shapes])
        pieces = zip(cut(packed, self.sizes), self.shapes, strict=True)
        return [piece.reshape(shape) for piece, shape in pieces]


@functools.lru_cache(maxsize=512)
def _defined(launcher: Gpu, kernel: Kernel, slots: int) -> Callable[..., list[mx.array]]:
    return launcher.define(source_of(launcher, kernel, slots))


def source_of(launcher: Gpu, kernel: Kernel, slots: int) -> Source:
    """The kernel for up to this many members. Each thread first finds its member."""
    separate = [name for name, operand in kernel.operands.items() if operand.role is Role.SEPARATE]
    lines = [
        f"constexpr int SLOTS = {slots}, LANES = {_lanes(kernel)};",
        f"constexpr bool WHOLE_ROWS = {str(kernel.whole_rows).lower()};",
        f"const uint32_t place = {launcher.thread_index};",
        f"const int lane = int(place % LANES), team = int(place % {GROUP} / LANES);",
        f"const int64_t tile = place / {GROUP};",
        "if (tile >= members[SLOTS * refopt::COLUMNS + refopt::FIRST_TILE]) return;",
        "int member = 0;",
        "for (int later = 1; later < SLOTS; later++) {",
        "  member += int(tile >= members[later * refopt::COLUMNS + refopt::FIRST_TILE]);",
        "}",
        "const auto entry = members + member * refopt::COLUMNS;",
        member_source(kernel, _rows_per_tile(kernel)),
    ]
    input_names = ["members"]
    for name, (role, *_) in kernel.operands.items():
        lines.append(f"auto in_{name} = {buffer_name(name)}{offset_source(role)};")
        input_names += [buffer_name(name, i) for i in range(slots if name in separate else 1)]
    for slot in range(1, slots if separate else 1):
        choices = " ".join(f"in_{name} = {buffer_name(name, slot)};" for name in separate)
        lines.append(f"if (member == {slot}) {{ {choices} }}")
    outputs = traced(kernel)
    for name, (_, per_row) in outputs.items():
        offset = offset_source(Role.PER_ROW if per_row else Role.PACKED)
        lines.append(f"auto out_{name} = result_{name}{offset};")
    source, header = "\n".join([*lines, body_of(kernel)]), headers(launcher.header, "common", "gpu")
    # MLX keeps compiled kernels by name, on CUDA even from one process to the next.
    digest = hashlib.sha256(repr([header, source, kernel.operands]).encode()).hexdigest()[:16]
    return Source(
        f"refopt_{kernel.name}_{digest}",
        tuple(input_names),
        tuple(f"result_{name}" for name in outputs),
        source,
        header,
        not any(operand.strided for operand in kernel.operands.values()),
    )


def _lanes(kernel: Kernel) -> int:
    """How many threads share a row: a power of two."""
    return min(GROUP, 1 << ((kernel.width - 1) // COLUMNS_PER_LANE).bit_length())


def _rows_per_tile(kernel: Kernel) -> int:
    lanes = _lanes(kernel)
    return GROUP // lanes * -(-ELEMENTS_PER_THREAD * lanes // kernel.width)
