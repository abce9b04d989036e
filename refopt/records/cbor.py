"""Items as deterministic CBOR, with RFC 8746 arrays. docs/records.md has the format.

The bulk of an array is never copied: it is written from its own memory and read as a view.
"""

import math
from collections.abc import Iterator
from typing import Any

import cbor2
import numpy as np

from refopt.arrays import Array, dtype_named
from refopt.records.items import RecordError

Bytes = bytes | memoryview

MAX_DEPTH = 32
MAX_ITEMS = 5_000_000

SHAPED = 40
TAGS = {"uint8": 64, "uint16": 69, "uint32": 70, "uint64": 71}
TAGS |= {"int8": 72, "int16": 77, "int32": 78, "int64": 79}
TAGS |= {"float16": 84, "float32": 85, "float64": 86}
DTYPES = {tag: np.dtype(name).newbyteorder("<") for name, tag in TAGS.items()}
# RFC 8746 has no tag for these, so they travel as unsigned integers under their name.
UNTAGGED = ("bfloat16", "bool", "complex64")

BYTES, TEXT, LIST, MAP, TAG, SIMPLE = range(2, 8)


def encode(item: Any) -> bytes:
    """The item as CBOR."""
    return b"".join(chunks(item))


def chunks(item: Any) -> Iterator[Bytes]:
    """The item as pieces of CBOR. cbor2 alone would hold several copies of each array."""
    if isinstance(item, dict):
        if not all(isinstance(key, str) for key in item):
            raise TypeError(f"a record's keys are text, got {list(item)!r:.60}")
        yield _head(MAP, len(item))
        for encoded, key in sorted((cbor2.dumps(key), key) for key in item):
            yield encoded
            yield from chunks(item[key])
    elif isinstance(item, list | tuple):
        yield _head(LIST, len(item))
        for entry in item:
            yield from chunks(entry)
    elif isinstance(item, np.ndarray | np.generic):
        yield from _array_chunks(np.asarray(item))
    elif item is None or isinstance(item, float | str) or _is_small_integer(item):
        yield cbor2.dumps(item, canonical=True)
    else:
        raise TypeError(f"a record cannot hold {item!r:.60}")


def _is_small_integer(item: Any) -> bool:
    return isinstance(item, int) and -(2**64) <= item < 2**64


def _head(major: int, argument: int) -> bytes:
    unsigned = cbor2.dumps(argument)
    return bytes([unsigned[0] | major << 5]) + unsigned[1:]


def _array_chunks(array: Array) -> Iterator[Bytes]:
    name = array.dtype.name
    if name not in TAGS and name not in UNTAGGED:
        raise TypeError(f"a record cannot hold an array of {name}")
    if array.size == 0:
        yield from chunks({"type": "empty", "dtype": name, "shape": array.shape})
    elif name in UNTAGGED:
        yield from chunks({"type": name, "bits": array.view(f"u{array.itemsize}")})
    else:
        shape = _head(TAG, SHAPED) + _head(LIST, 2) + cbor2.dumps(array.shape)
        yield shape + _head(TAG, TAGS[name]) + _head(BYTES, array.nbytes)
        yield np.ascontiguousarray(array, DTYPES[TAGS[name]]).reshape(-1).view(np.uint8).data


def decode(data: Bytes, copy: bool = True) -> Any:
    """The one item in `data`, or a RecordError. Without `copy`, arrays are views of `data`."""
    skeleton, blobs = _scan(memoryview(data))

    def from_tag(tag: cbor2.CBORTag, immutable: bool) -> Array:
        if tag.tag != SHAPED:
            elements = np.frombuffer(blobs[tag.value], DTYPES[tag.tag])
            return elements.copy() if copy else elements
        shape, elements = tag.value
        if not isinstance(elements, np.ndarray) or elements.size != math.prod(_shape(shape)):
            raise ValueError(f"the elements do not fill the shape {list(shape)}")
        return elements.reshape(shape)

    try:
        item = cbor2.loads(
            skeleton, tag_hook=from_tag, allow_duplicate_keys=False, strict_hashable_types=True
        )
        return _with_named_arrays(item)
    except (cbor2.CBORDecodeError, TypeError, ValueError, KeyError) as error:
        raise RecordError(f"malformed: {error.__cause__ or error!s:.200}") from None


def _shape(shape: Any) -> tuple[int, ...]:
    if len(shape) > 32 or not all(type(n) is int and 0 <= n < 2**48 for n in shape):
        raise ValueError(f"not a shape: {shape!r:.60}")
    return tuple(shape)


def _with_named_arrays(item: Any) -> Any:
    if isinstance(item, list):
        return [_with_named_arrays(entry) for entry in item]
    if not isinstance(item, dict):
        return item
    kind = item.get("type")
    if isinstance(kind, str) and kind == "empty":
        if 0 not in _shape(item["shape"]) or item["dtype"] not in (*TAGS, *UNTAGGED):
            raise ValueError("not an empty array")
        return np.empty(item["shape"], dtype_named(item["dtype"]))
    if isinstance(kind, str) and kind in UNTAGGED:
        if getattr(item["bits"], "dtype", None) != np.dtype(f"u{dtype_named(kind).itemsize}"):
            raise ValueError(f"the bits of {kind} must be unsigned integers of its size")
        return item["bits"].view(dtype_named(kind))
    return {key: _with_named_arrays(entry) for key, entry in item.items()}


def _scan(data: memoryview) -> tuple[bytes, list[memoryview]]:
    """Enforce the limits and the set of tags before cbor2 builds anything.

    Returns the CBOR with a number in place of each array's bytes, and those bytes.
    """
    pieces: list[Bytes] = []
    blobs: list[memoryview] = []
    awaited, promised, position, copied, in_array = [1], 1, 0, 0, False
    while awaited:
        if position >= len(data):
            raise RecordError("it is truncated")
        start, major, argument = position, data[position] >> 5, data[position] & 31
        position += 1
        if argument > 27 or (major == SIMPLE and argument not in (20, 21, 22, 25, 26, 27)):
            raise RecordError(f"unsupported CBOR at byte {start}: lengths must be definite")
        if argument >= 24:
            position += 1 << (argument - 24)
            argument = int.from_bytes(data[start + 1 : position])
        if (major == BYTES) != in_array:
            raise RecordError(f"byte {start}: byte strings and typed-array tags go together")
        in_array = major == TAG and argument in DTYPES
        if major == TAG and not in_array and argument != SHAPED:
            raise RecordError(f"the CBOR tag {argument} is not allowed")
        if major == BYTES:
            pieces += [data[copied:start], cbor2.dumps(len(blobs))]
            blobs.append(data[position : position + argument])
            copied = position + argument
        if major in (BYTES, TEXT):
            position += argument
        awaited[-1] -= 1
        if LIST <= major <= TAG:
            awaited.append(1 if major == TAG else argument * (2 if major == MAP else 1))
            promised += awaited[-1]
            if len(awaited) > MAX_DEPTH:
                raise RecordError(f"it is nested more than {MAX_DEPTH} deep")
            if promised > MAX_ITEMS:
                raise RecordError(f"it holds more than {MAX_ITEMS:,} items")
        while awaited and not awaited[-1]:
            awaited.pop()
    if position != len(data):
        raise RecordError("it is truncated" if position > len(data) else "bytes follow its end")
    return b"".join([*pieces, data[copied:]]), blobs
