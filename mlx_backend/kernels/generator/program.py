"""Traces a kernel's function, and finds out for each value how often it must be computed."""

import enum
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_backend.kernels.generator import expressions
from mlx_backend.kernels.generator.expressions import UnsupportedError
from mlx_backend.kernels.generator.kernel import Kernel, Operand, Position, Role
from refopt.arrays import Shape

TABLE_LENGTH = 101  # of a table while it is traced; the kernel takes any length


class Level(enum.IntEnum):
    """A value is the same throughout a member, or throughout a row, or differs by element."""

    SCALAR = 0
    ROW = 1
    ELEMENT = 2


@dataclass(eq=False)
class Value:
    """One variable of the kernel.

    Attributes:
        text: Its expression with {0}, {1} and so on for the operands, or for a reduction its kind.
        reduces: Whether it is the sum or maximum of its operand along the row.
    """

    dtype: mx.Dtype
    level: Level
    text: str
    operands: tuple["Value", ...] = ()
    reduces: bool = False

    def __post_init__(self) -> None:
        self.passes_needed: int = self.reduces + max(
            (operand.passes_needed for operand in self.operands), default=0
        )


class Output(NamedTuple):
    """A result, which has either a value for each row or one for each element."""

    value: Value
    per_row: bool


@functools.lru_cache(maxsize=512)
def traced(kernel: Kernel) -> dict[str, Output]:
    """The outputs by name. Raises UnsupportedError if the function is not one on rows."""
    rows, width = traced_rows(kernel.width), kernel.width
    samples = [mx.zeros(_shape(o, rows, width), o.dtype) for o in kernel.operands.values()]
    position = {
        "first + column": mx.zeros((rows, width), mx.uint32),
        "row": mx.zeros((rows, 1), mx.uint32),
        "member": mx.array(0),
        "tag": mx.array(0),
    }
    names: list[str] = []

    def function(*arrays: mx.array) -> list[mx.array]:
        inputs = dict(zip(kernel.operands, arrays, strict=False))
        outputs = kernel.function(inputs, Position(*arrays[len(samples) :]))
        names[:] = outputs
        return list(outputs.values())

    nodes: list[dict[str, Any]] = []
    mx.export_function(nodes.append, function, *samples, *position.values())
    parts = {node["type"]: node.get(node["type"]) or [] for node in nodes}
    ids = [id for id, _, _ in parts["inputs"]]
    reader = _Reader(kernel, rows, dict(zip(ids, kernel.operands, strict=False)))
    for id, (text, sample) in zip(ids[len(samples) :], position.items(), strict=True):
        level = Level.ELEMENT if "column" in text else Level.ROW if sample.ndim else Level.SCALAR
        reader.values[id] = Value(sample.dtype, level, text)
    for id, array in parts["constants"]:
        reader.keep(id, Value(array.dtype, Level.SCALAR, expressions.constant(array)))
    for node in nodes:
        if node["type"] == "primitive":
            reader.keep(node["outputs"][0][0], reader.value_of(node))
    return {
        name: Output(reader.value(id), math.prod(shape) != rows * width)
        for name, (id, shape, _) in zip(names, parts["outputs"], strict=True)
    }


def traced_rows(width: int) -> int:
    """How many rows a function is traced on. A number other than the width tells the axes apart."""
    return 3 if width != 3 else 5


def _shape(operand: Operand, rows: int, width: int) -> Shape:
    if operand.role in (Role.TABLE, Role.PER_MEMBER):
        return () if operand.entry is None else (TABLE_LENGTH, *operand.entry)
    return rows, 1 if operand.role is Role.PER_ROW else width


class _Reader:
    """Turns the nodes of a trace into values. Both know an array by the id that MLX gave it."""

    def __init__(self, kernel: Kernel, rows: int, input_names: dict[str, str]) -> None:
        self.kernel, self.rows, self.input_names = kernel, rows, input_names
        self.values: dict[str, Value] = {}
        self._distinct: dict[tuple[Any, ...], Value] = {}
        for id, name in input_names.items():
            role, _, entry, _ = kernel.operands[name]
            if role is Role.PER_ROW:
                self.values[id] = self._load(name, Level.ROW, "row")
            elif role in (Role.SEPARATE, Role.PACKED):
                self.values[id] = self._load_column(name, "column")
            elif entry is None:
                self.values[id] = self._load(name, Level.SCALAR, "0")

    def keep(self, id: str, value: Value) -> None:
        """Equal computations become one value. No compiler would merge two equal sums."""
        self.values[id] = self._distinct.setdefault(
            (value.dtype, value.text, value.operands), value
        )

    def value(self, id: str) -> Value:
        if id not in self.values:
            raise UnsupportedError(f"it uses the whole of the table {self.input_names[id]}")
        return self.values[id]

    def value_of(self, node: dict[str, Any]) -> Value:
        name, arguments, (_, shape, dtype) = node["name"], node["arguments"], node["outputs"][0]
        ids, width = [id for id, _, _ in node["inputs"]], self.kernel.width
        if _squeezed(shape) not in map(_squeezed, ((), (self.rows,), (width,), (self.rows, width))):
            raise UnsupportedError(f"its {name} makes an array of shape {shape}")
        if name == "Arange" and arguments == [0, width, 1]:
            return Value(dtype, Level.ELEMENT, "column")
        if name in ("Slice", "Gather", "GatherAxis") and ids[0] in self.input_names:
            return self._indexed(node, self.input_names[ids[0]], *map(self.value, ids[1:]))
        operands = tuple(map(self.value, ids))
        if name in expressions.IDENTITIES:
            return operands[0]
        if name == "Reduce":
            kind, source = expressions.REDUCTIONS.get((arguments[0], dtype)), node["inputs"][0][1]
            if not kind or arguments[1] != [len(source) - 1] or source[-1] != width:
                raise UnsupportedError("it reduces over something other than a row")
            return Value(dtype, Level.ROW, kind, operands, reduces=True)
        if not operands:
            raise UnsupportedError(f"it uses {name}")
        text = expressions.expression(name, arguments, [o.dtype for o in operands], dtype)
        return Value(dtype, max(operand.level for operand in operands), text, operands)

    def _indexed(self, node: dict[str, Any], name: str, *indices: Value) -> Value:
        """A read of an input: of an entry of a table, or of another column of the same row."""
        (role, _, entry, strided), arguments = self.kernel.operands[name], node["arguments"]
        match node["name"], role, indices:
            case "GatherAxis", Role.SEPARATE | Role.PACKED, [index] if arguments == [1]:
                return self._load_column(name, "{0}", index)
            case "Slice", Role.TABLE, [] if math.prod(node["outputs"][0][1]) == 1 and not entry:
                return self._load(name, Level.SCALAR, str(arguments[0][0]))
            case "Gather", Role.TABLE, [index] if arguments[0] == [0]:
                if math.prod(entry or ()) > 1:
                    return self._load(name, Level.ELEMENT, "int64_t({0}) * WIDTH + column", index)
                at = f"{{0}} * {buffer_name(name)}_strides[0]" if strided else "{0}"
                return self._load(name, index.level, at, index)
        raise UnsupportedError(f"it uses {node['name']} on {name}")

    def _load_column(self, name: str, column: str, *operands: Value) -> Value:
        strided = self.kernel.operands[name].strided
        at = f"first_{name} + {column} * stride_{name}" if strided else f"first + {column}"
        return self._load(name, Level.ELEMENT, at, *operands)

    def _load(self, name: str, level: Level, at: str, *operands: Value) -> Value:
        dtype, text = self.kernel.operands[name].dtype, f"in_{name}[{at}]"
        if dtype in expressions.SIXTEEN_BIT_FLOATS:
            text = f"refopt::bit_cast<uint16_t>({text})"
        return Value(dtype, level, text, operands)


def buffer_name(name: str, slot: int = 0) -> str:
    """What a GPU's kernel calls an input. MLX adds `_shape`, `_strides` and `_ndim` to that."""
    return f"buffer{slot}_{name}"


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)
