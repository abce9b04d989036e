"""What a kernel computes: a function on rows, applied to every row of several tensors.

The tensors of one launch are its members. Each is cut into rows of the kernel's width, of which
the last may be shorter. The function is written for a batch of rows, of shape [rows, width].
"""

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from refopt.arrays import Shape

Arrays = dict[str, mx.array]
Inputs = dict[str, Any]  # an array, or for a SEPARATE operand a list of them

# Long enough for each of a GPU's 32 lanes to work out a step's scalars for eight elements at once.
ELEMENTWISE_WIDTH = 256


class Role(enum.Enum):
    """How an input holds its values."""

    SEPARATE = "one array for each member"
    PACKED = "one array with the elements of all members, end to end"
    PER_ROW = "one array with a value for each row of each member"
    PER_MEMBER = "one array with a value for each member"
    TABLE = "a scalar, or an array that the function indexes"


class Operand(NamedTuple):
    """One input of a kernel.

    Attributes:
        entry: For a table, the shape of one entry, or None if the table is a scalar.
        strided: Whether a GPU reads it where it lies, and not from a row-major copy.
    """

    role: Role
    dtype: mx.Dtype
    entry: Shape | None = None
    strided: bool = False


class Position(NamedTuple):
    """Where the rows are that the function has been given.

    Attributes:
        element: The row-major index of each element within its member.
        row: The number of each row within its member.
        member: The member's place in the launch.
        tag: A whole number that the caller has given to this member.
    """

    element: mx.array
    row: mx.array
    member: mx.array
    tag: mx.array


@dataclass(frozen=True, eq=False)
class Kernel:
    """A function on rows, and how its inputs are held.

    An output that has the name of an input is its successor, and is held as that is. Any other
    output comes as one flat array.

    Attributes:
        example: Makes valid inputs for members of given shapes, to check the kernel with.
        whole_rows: Whether the size of every member is a multiple of the width.
    """

    name: str
    function: Callable[[Arrays, Position], Arrays]
    operands: Mapping[str, Operand]
    width: int
    example: Callable[[np.random.Generator, list[Shape]], Inputs]
    whole_rows: bool = False

    def role_of(self, name: str) -> Role:
        """The role of an input. A name that no input has counts as a table's."""
        return self.operands[name].role if name in self.operands else Role.TABLE

    def as_graph(self, shapes: Sequence[Shape], inputs: Inputs, tags: mx.array) -> Arrays:
        """What a launch computes, in MLX's own operations. Each output is one flat array."""
        pieces, elements_before, rows_before = defaultdict(list), 0, 0
        for member, size in enumerate(map(math.prod, shapes)):
            full, rest = divmod(size, self.width)
            for first_row, rows, width in ((0, full, self.width), (full, 1, rest)):
                if not rows * width:
                    continue
                first, arrays = first_row * self.width, dict(inputs)
                for name, (role, *_) in self.operands.items():
                    if role is Role.SEPARATE:
                        arrays[name] = _rows(inputs[name][member], first, rows, width)
                    elif role is Role.PACKED:
                        arrays[name] = _rows(inputs[name], elements_before + first, rows, width)
                    elif role is Role.PER_ROW:
                        arrays[name] = _rows(inputs[name], rows_before + first_row, rows, 1)
                    elif role is Role.PER_MEMBER:
                        arrays[name] = inputs[name].flatten()[member]
                position = Position(
                    mx.arange(first, first + rows * width, dtype=mx.uint32).reshape(rows, width),
                    mx.arange(first_row, first_row + rows, dtype=mx.uint32).reshape(rows, 1),
                    mx.array(member),
                    tags[member].astype(mx.int32),
                )
                for name, output in self.function(arrays, position).items():
                    if not (first_row and self.role_of(name) is Role.PER_MEMBER):
                        pieces[name].append(output.flatten())
            elements_before += size
            rows_before += full + bool(rest)
        return {name: mx.concatenate(own) for name, own in pieces.items()}


def _rows(array: mx.array, first: int, rows: int, width: int) -> mx.array:
    return array.flatten()[first : first + rows * width].reshape(rows, width)
