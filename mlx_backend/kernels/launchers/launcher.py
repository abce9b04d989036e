"""What all launchers share. A launch is cut into tiles, and a tile is a few rows of one member."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_backend.kernels.generator.kernel import Inputs, Kernel, Role
from mlx_backend.kernels.generator.program import traced
from refopt.arrays import Shape

# The columns of a launch's table, as in headers/common.h. A last line holds the totals.
FIRST_TILE, FIRST_ELEMENT, FIRST_ROW, SIZE, TAG = range(5)
# Metal passes a shorter array in another address space, so the two kinds cannot share a launch.
SHORTEST_IN_DEVICE_MEMORY = 8


class KernelError(RuntimeError):
    """A generated kernel did not compile, or did not compute what its function does."""


@functools.cache
def headers(*names: str) -> str:
    """The text of these files in `headers`."""
    folder = Path(__file__).parent / "headers"
    return "".join((folder / f"{name}.h").read_text(encoding="utf-8") for name in names)


def member_source(kernel: Kernel, rows_per_tile: int) -> str:
    """Source that finds a tile's rows, given `tile` and its member's `entry` in the table."""
    return f"""constexpr int WIDTH = {kernel.width}, TILE_ROWS = {rows_per_tile};
const int64_t size = entry[refopt::SIZE];
const int32_t tag = int32_t(entry[refopt::TAG]);
const int64_t rows = entry[refopt::COLUMNS + refopt::FIRST_ROW] - entry[refopt::FIRST_ROW];
const int64_t first_row = (tile - entry[refopt::FIRST_TILE]) * TILE_ROWS;
const int64_t end_row = first_row + TILE_ROWS < rows ? first_row + TILE_ROWS : rows;
"""


def output_role(kernel: Kernel, name: str) -> Role:
    """How an output holds its values."""
    if (role := kernel.role_of(name)) in (Role.SEPARATE, Role.PER_MEMBER):
        return role
    return Role.PER_ROW if traced(kernel)[name].per_row else Role.PACKED


def offset_source(role: Role) -> str:
    """Source that moves a pointer to an array on to the member's part of it."""
    if role is Role.PER_MEMBER:
        return " + member"
    column = {Role.PACKED: "FIRST_ELEMENT", Role.PER_ROW: "FIRST_ROW"}.get(role)
    return f" + entry[refopt::{column}]" if column else ""


class Launch:
    """A kernel that is ready to run on members of fixed shapes, none of which is empty."""

    def __init__(self, kernel: Kernel, shapes: Sequence[Shape], rows_per_tile: int, lines: int):
        self.kernel, self.shapes, self.outputs = kernel, tuple(shapes), traced(kernel)
        self.sizes = [math.prod(shape) for shape in shapes]
        sizes = np.array(self.sizes + [0] * (lines + 1 - len(shapes)), np.int64)
        rows = -(-sizes // kernel.width)
        counts = np.column_stack([-(-rows // rows_per_tile), sizes, rows])
        self._table = np.column_stack([counts.cumsum(0) - counts, sizes, np.zeros_like(sizes)])
        self.tiles, self.elements, self.rows = self._table[-1, :SIZE].tolist()
        self.table = mx.array(self._table)

    def tagged(self, tags: Sequence[int]) -> mx.array:
        """The table, with these tags for the members."""
        table = self._table.copy()
        table[: len(tags), TAG] = tags
        return mx.array(table)

    def output_shape(self, name: str, inputs: Inputs) -> Shape:
        """The shape of an output that is held in one array."""
        if self.kernel.role_of(name) in (Role.PACKED, Role.PER_ROW, Role.PER_MEMBER):
            return inputs[name].shape
        return (self.rows if self.outputs[name].per_row else self.elements,)

    def __call__(self, inputs: Inputs, table: mx.array | None = None) -> Inputs:
        """The outputs. No input changes."""
        raise NotImplementedError


class Launcher:
    """Runs kernels on one kind of device.

    Attributes:
        name: What `optimizer.kernels` says.
        buffers: How many arrays one launch can read and write, or None for any number.
        traceable: Whether a launch is a node of MLX's graph, and so needs no values yet.
        only_counts: Whether its launches are merely listed, and never run or transformed.
    """

    name: str
    buffers: int | None = None
    traceable = False
    only_counts = False

    def capacity(self, kernel: Kernel) -> int | None:
        """The most members of one launch, or None for any number."""
        roles = [kernel.role_of(name) for name in (*kernel.operands, *traced(kernel))]
        separate = roles.count(Role.SEPARATE)
        others = 1 + len(roles) - separate  # the 1 is the table
        return (self.buffers - others) // separate if self.buffers and separate else None

    def slots(self, kernel: Kernel, members: int) -> int | None:
        """For how many members the source of such a launch is written, or None for any number."""
        return None

    def launch(self, kernel: Kernel, shapes: Sequence[Shape]) -> Launch:
        """The kernel for members of these shapes. It has not been checked."""
        raise NotImplementedError


Action = Callable[[], object]
