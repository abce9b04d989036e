"""Reads from a function's trace whether it is elementwise, and what it then computes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_backend.kernels.generator.expressions import EXPRESSIONS, IDENTITIES, UNSIGNED_EXPRESSIONS
from mlx_backend.kernels.self_check import warn_once

# MLX's primitives that no generated kernel has, but that are elementwise all the same.
WITHOUT_KERNEL = """ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTan2 ArcTanh Cos Cosh Erf ErfInv
LogAddExp Sin Tan"""
ELEMENTWISE = {"AsType", "View", *WITHOUT_KERNEL.split()}
ELEMENTWISE |= {name for name, *_ in EXPRESSIONS | UNSIGNED_EXPRESSIONS}


class Trace(NamedTuple):
    """What a function does.

    Attributes:
        formulas: If it is elementwise, something that is equal for equal computations whatever
            the shapes are. Otherwise None.
        inputs_used: For each output, the positions of the inputs that it is computed from.
    """

    formulas: list[Any] | None
    inputs_used: list[frozenset[int]]
    draws_random_numbers: bool


def trace_of(function: Callable[..., list[mx.array]], inputs: Sequence[mx.array]) -> Trace:
    """Trace a function of arrays, of which those with several elements have the first's shape."""
    nodes: list[dict[str, Any]] = []
    mx.export_function(nodes.append, function, *inputs)
    try:
        return _read(nodes, inputs[0].shape)
    except (LookupError, TypeError, ValueError) as error:  # a later MLX may describe traces anew
        warn_once(f"kernels could not be generated, since MLX's trace is unreadable: {error!r}")
        return Trace(None, [frozenset(range(len(inputs))) for _ in function(*inputs)], False)


def _read(nodes: list[dict[str, Any]], shape: Sequence[int]) -> Trace:
    parts = {node["type"]: node.get(node["type"]) or [] for node in nodes}
    primitives = [node for node in nodes if node["type"] == "primitive"]
    used = {id: frozenset([position]) for position, (id, _, _) in enumerate(parts["inputs"])}
    for node in primitives:
        sources = frozenset[int]().union(*(used.get(id, ()) for id, _, _ in node["inputs"]))
        used |= {id: sources for id, _, _ in node["outputs"]}
    return Trace(
        _formulas(parts, primitives, _squeezed(shape)),
        [used.get(id, frozenset()) for id, _, _ in parts["outputs"]],
        any(node["name"] == "RandomBits" for node in primitives),
    )


def _formulas(
    parts: dict[str, Any], primitives: list[dict[str, Any]], shape: tuple[int, ...]
) -> list[Any] | None:
    numbers = {id: position for position, (id, _, _) in enumerate(parts["inputs"])}
    lines: dict[Any, int] = {}

    def number_of(*line: Any) -> int:
        return lines.setdefault(line, len(parts["inputs"]) + len(lines))

    constants = dict(parts["constants"])
    if any(array.size != 1 for array in constants.values()):
        return None

    def known(id: str) -> int:
        return numbers[id] if id in numbers else number_of(repr(constants[id].item()))

    for node in primitives:
        name, (id, own, dtype) = node["name"], node["outputs"][0]
        if name not in ELEMENTWISE | IDENTITIES or (math.prod(own) > 1 and _squeezed(own) != shape):
            return None
        operands = [known(source) for source, _, _ in node["inputs"]]
        line = name, repr(node["arguments"]), str(dtype), *operands
        numbers[id] = operands[0] if name in IDENTITIES else number_of(*line)
    return [[known(id) for id, _, _ in parts["outputs"]], list(lines)]


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)
