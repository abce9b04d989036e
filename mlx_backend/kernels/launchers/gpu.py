"""Runs a kernel through `mx.fast.metal_kernel` or `mx.fast.cuda_kernel`, as a node of the graph."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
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
    output_role,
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
    """The successor of a SEPARATE input is an array of its own for each member.

    Views of one packed array would take fewer buffers. But each would keep the whole alive while
    its parameter does not step, and would not be aligned as a library's matrix product may need.
    """

    def __init__(self, launcher: Gpu, kernel: Kernel, shapes: Sequence[Shape]) -> None:
        self._slots = launcher.slots(kernel, len(shapes))
        super().__init__(kernel, shapes, _rows_per_tile(kernel), self._slots)
        self._launcher = launcher
        self._custom_kernel = _defined(launcher, kernel, self._slots)

    def __call__(self, inputs: Inputs, table: mx.array | None = None) -> Inputs:
        shapes = {
            name: [*self.shapes] if self._is_separate(name) else self.output_shape(name, inputs)
            for name in self.outputs
        }
        run: Function = functools.partial(self._dispatch, shapes)
        if not self._launcher.only_counts:
            run = transformed_as(run, functools.partial(self._as_graph, shapes))
        arrays = _flat({name: inputs[name] for name in self.kernel.operands})
        return self._named(self.outputs, run(self.table if table is None else table, *arrays))

    def _is_separate(self, name: str) -> bool:
        return self.kernel.role_of(name) is Role.SEPARATE

    def _named(self, names: Iterable[str], arrays: Sequence[mx.array], spare: int = 0) -> Inputs:
        """The inverse of `_flat`. It drops what was there for `spare` slots without a member."""
        rest, members = iter(arrays), len(self.shapes)
        return {
            name: [next(rest) for _ in range(members + spare)][:members]
            if self._is_separate(name)
            else next(rest)
            for name in names
        }

    def _dispatch(self, shapes: Inputs, table: mx.array, *arrays: mx.array) -> list[mx.array]:
        spare = self._slots - len(self.shapes)
        buffers = [table, *_flat(self._named(self.kernel.operands, arrays), spare)]
        dtypes = {
            name: [value.dtype] * len(self.shapes) if self._is_separate(name) else value.dtype
            for name, (value, _) in self.outputs.items()
        }
        all_shapes = {k: s + [()] * spare if isinstance(s, list) else s for k, s in shapes.items()}
        assert len(buffers) + len(_flat(all_shapes)) <= (self._launcher.buffers or 0)  # unchecked
        outputs = self._custom_kernel(
            # Metal would pass a 0-d array as a reference and not as a pointer.
            inputs=[buffer if buffer.ndim else buffer.reshape(1) for buffer in buffers],
            output_shapes=_flat(all_shapes),
            output_dtypes=_flat(dtypes, spare),
            grid=(self.tiles * GROUP, 1, 1),
            threadgroup=(THREADGROUP, 1, 1),
        )
        return _flat(self._named(self.outputs, outputs, spare))

    def _as_graph(self, shapes: Inputs, table: mx.array, *arrays: mx.array) -> list[mx.array]:
        inputs = self._named(self.kernel.operands, arrays)
        flat = self.kernel.as_graph(self.shapes, inputs, table[:, TAG])
        pieces = {k: cut(a, self.sizes) if self._is_separate(k) else a for k, a in flat.items()}
        return [a.reshape(shape) for a, shape in zip(_flat(pieces), _flat(shapes), strict=True)]


def _flat(named: Inputs, spare: int = 0) -> list[Any]:
    """The values in order, with each list spread out and its first entry in the spare slots."""
    lists = (own + own[:1] * spare if isinstance(own, list) else [own] for own in named.values())
    return [value for own in lists for value in own]


@functools.lru_cache(maxsize=512)
def _defined(launcher: Gpu, kernel: Kernel, slots: int) -> Callable[..., list[mx.array]]:
    return launcher.define(source_of(launcher, kernel, slots))


def source_of(launcher: Gpu, kernel: Kernel, slots: int) -> Source:
    """The kernel for up to this many members. Each thread first finds its member."""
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
    outputs = traced(kernel)
    choices: list[str] = []

    def point(variable: str, names: Callable[[int], str], role: Role) -> list[str]:
        """Declare a pointer to the member's part of an array, and return the buffers behind it."""
        lines.append(f"auto {variable} = {names(0)}{offset_source(role)};")
        own = [names(slot) for slot in range(slots if role is Role.SEPARATE else 1)]
        choices.extend(f"if (member == {i}) {variable} = {own[i]};" for i in range(1, len(own)))
        return own

    input_names, output_names = ["members"], []
    for name, (role, *_) in kernel.operands.items():
        input_names += point(f"in_{name}", functools.partial(buffer_name, name), role)
    for name in outputs:
        names = functools.partial(buffer_name, f"new_{name}")
        output_names += point(f"out_{name}", names, output_role(kernel, name))
    lines += choices
    source, header = "\n".join([*lines, body_of(kernel)]), headers(launcher.header, "common", "gpu")
    # MLX keeps compiled kernels by name, on CUDA even from one process to the next.
    digest = hashlib.sha256(repr([header, source, kernel.operands]).encode()).hexdigest()[:16]
    return Source(
        f"refopt_{kernel.name}_{digest}",
        tuple(input_names),
        tuple(output_names),
        source,
        header,
        not any(operand.strided for operand in kernel.operands.values()),
    )


def _lanes(kernel: Kernel) -> int:
    """How many threads share a row: a power of two."""
    has_sums = any(value.passes_needed for value, _ in traced(kernel).values())
    columns = COLUMNS_PER_LANE if has_sums else ELEMENTS_PER_THREAD
    return min(GROUP, 1 << ((kernel.width - 1) // columns).bit_length())


def _rows_per_tile(kernel: Kernel) -> int:
    lanes = _lanes(kernel)
    return GROUP // lanes * -(-ELEMENTS_PER_THREAD * lanes // kernel.width)
