"""The arrays that are stored for one parameter: which there are, and how they are encoded."""

import functools
import math
from typing import Any

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.kernels import narrow
from mlx_backend.kernels.dtypes import dtype_name, from_file, widened
from refopt.arrays import Array, Shape, dtype_named
from refopt.narrow import BLOCK
from refopt.storage import narrowable

Fields = dict[str, mx.array]
SavedFields = dict[str, Array]  # the same in NumPy, on their way to or from a checkpoint

RESIDUAL = "residual"
TOP = "_top"  # ends the name of the block tops that go with a moment's int8 codes
CONVERTED_AT_ONCE = 1 << 18  # elements, in whole blocks


def decoded(fields: Fields, name: str, shape: Shape) -> mx.array:
    """A stored moment of a parameter of this shape, as floats."""
    if name + TOP in fields:
        return narrow.decode_blocks(fields[name], fields[name + TOP], shape)
    return widened(fields[name])


def encoded(name: str, value: mx.array, shape: Shape, dtype: mx.Dtype, random: mx.array) -> Fields:
    """A moment in bfloat16, or in codes of int8 or uint8."""
    if dtype == mx.bfloat16:
        return {name: narrow.round_stochastically(value, dtype, random)}
    codes, top = narrow.encode_blocks(value, shape, dtype == mx.int8, random)
    return {name: codes, name + TOP: top}


@functools.lru_cache(maxsize=4096)
def field_layout(rule: refopt.Rule[Any], shape: Shape, dtype: str) -> dict[str, tuple[Shape, Any]]:
    """The shape and dtype of each array that this rule stores for such a parameter."""
    if 0 in shape:
        return {}
    blank, layout = rule.blank_state(shape), {}
    full, narrowed = "float64" if dtype == "float64" else "float32", narrowable(blank, shape)
    for name, array in blank.arrays().items():
        if name in blank.tree_values():
            continue
        kept = rule.state_dtype if rule.state_dtype and name in narrowed else full
        layout[name] = array.shape, getattr(mx, kept)
        if kept == "int8":
            layout[name] = shape, mx.int8 if blank.moment_orders()[name] == 1 else mx.uint8
            layout[name + TOP] = (-(-math.prod(shape) // BLOCK),), mx.int16
    if dtype in ("bfloat16", "float16") and rule.rounding == "residual":
        layout[RESIDUAL] = shape, mx.int16
    return layout


def is_as_stored(rule: refopt.Rule[Any], shape: Shape, dtype: str, each: list[SavedFields]) -> bool:
    """Whether these parameters have all arrays that the rule stores, and in its dtypes."""
    for name, (_, kept) in field_layout(rule, shape, dtype).items():
        needed = dtype_named(dtype_name(kept))
        arrays = [fields.get(name) for fields in each]
        if not all(isinstance(array, np.ndarray) and array.dtype == needed for array in arrays):
            return False
    return True


def copied_fields(fields: SavedFields | Fields, float64: bool = False) -> Fields:
    """The fields as MLX's arrays."""
    return {k: a if isinstance(a, mx.array) else from_file(a, float64) for k, a in fields.items()}


def loaded_fields(rule: refopt.Rule[Any], shape: Shape, dtype: str, fields: Any) -> Fields:
    """`copied_fields` for arrays that the rule stores otherwise. Large ones come converted.

    Converting takes many times an array's memory, so it is done piece by piece.
    """
    size, wide = math.prod(shape), dtype == "float64"
    blank = rule.blank_state(shape).arrays()
    is_uniform = all(a.shape == shape and not any(a.strides) for a in blank.values())
    is_flat = is_uniform and rule.elementwise
    if not (fields and is_flat and CONVERTED_AT_ONCE < size < 2**31):
        return copied_fields(fields, wide)
    flat = {name: array.reshape(-1) for name, array in fields.items()}
    result = {name: mx.zeros(*kind) for name, kind in field_layout(rule, (size,), dtype).items()}
    mx.clear_cache()
    for start in range(0, size, CONVERTED_AT_ONCE):
        stop = min(start + CONVERTED_AT_ONCE, size)
        piece = {name: array[_span(name, start, stop)] for name, array in flat.items()}
        converted = stored_fields(rule, (stop - start,), dtype, copied_fields(piece, wide))
        for name, array in converted.items():
            result[name][_span(name, start, stop)] = array
        mx.eval(result)
    return {name: a if name.endswith(TOP) else a.reshape(shape) for name, a in result.items()}


def _span(name: str, start: int, stop: int) -> slice:
    return slice(start // BLOCK, -(-stop // BLOCK)) if name.endswith(TOP) else slice(start, stop)


def stored_fields(rule: refopt.Rule[Any], shape: Shape, dtype: str, fields: Fields) -> Fields:
    """One parameter's arrays, stored as this rule stores them. Missing ones start afresh."""
    layout, blank = field_layout(rule, shape, dtype), rule.blank_state(shape).arrays()
    result: Fields = {}
    for name, (own_shape, kept) in layout.items():
        if name in result:
            continue
        if name in fields and fields[name].dtype == kept:
            result |= {key: fields[key] for key in (name, name + TOP) if key in fields}
        elif name in fields:
            result |= _converted(name, decoded(fields, name, shape), kept)
        elif name in blank and (start := _starting_value(blank[name], kept)) is not None:
            result |= _converted(name, start, kept)
        else:
            result[name] = mx.zeros(own_shape, kept)
    return result


def _starting_value(blank: Array, kept: mx.Dtype) -> mx.array | None:
    """The reference's, as data. None stands for zeros."""
    dtype = kept if kept == mx.float64 else mx.float32
    if any(blank.strides):
        return mx.array(np.array(blank, dtype_name(dtype)), dtype)
    value = float(blank.flat[0])
    return mx.full(blank.shape, mx.array(value, dtype)) if value else None


def _converted(name: str, value: mx.array, kept: mx.Dtype) -> Fields:
    if kept.size >= 4:
        return {name: value.astype(kept)}
    random = narrow.random_bits(narrow.indices(value.shape), mx.array(0), name)
    return encoded(name, value, value.shape, kept, random)
