"""Items as deterministic CBOR, with RFC 8746 arrays. docs/records.md has the format.

The bulk of an array is never copied: it is written from its own memory and read as a view.
"""

import functools
import math
import struct
from collections.abc import Iterator
from typing import Any

import cbor2
import numpy as np

from refopt.arrays import Array, Shape, dtype_named
from refopt.records.items import RecordError
from refopt.records.mapped import done_with

Bytes = bytes | bytearray | memoryview

MAX_DEPTH = 32
MAX_AXES = 32
MAX_ITEMS = 5_000_000

SHAPED = 40
TAGS = {"uint8": 64, "uint16": 69, "uint32": 70, "uint64": 71}
TAGS |= {"int8": 72, "int16": 77, "int32": 78, "int64": 79}
TAGS |= {"float16": 84, "float32": 85, "float64": 86}
DTYPES = {tag: np.dtype(name).newbyteorder("<") for name, tag in TAGS.items()}
# RFC 8746 has no tag for these, so they travel as unsigned integers under their name.
UNTAGGED = ("bfloat16", "bool", "complex64")

UNSIGNED, NEGATIVE, BYTES, TEXT, LIST, MAP, TAG, SIMPLE = range(8)
CONSTANTS = {20: False, 21: True, 22: None}
FLOATS = {25: ">e", 26: ">f", 27: ">d"}


def encode(item: Any) -> bytes:
    """The item as CBOR."""
    return b"".join(chunks(item))


def chunks(item: Any) -> Iterator[Bytes]:
    """The item as pieces of CBOR. cbor2 alone would hold several copies of each array.

    An item that `decode` would refuse raises here, before there is a first piece.
    """
    encoder = _Encoder()
    encoder.add(item, 1)
    return encoder.chunks()


def decode(data: Bytes, copy: bool = True) -> Any:
    """The one item in `data`, or a RecordError. Without `copy`, arrays are views of `data`."""
    decoder = _Decoder(memoryview(data), copy)
    try:
        item = decoder.item(1)
    except RecordError:
        raise
    except (IndexError, struct.error):
        raise RecordError("it is truncated") from None
    except (TypeError, ValueError, KeyError) as error:
        raise RecordError(f"malformed: {error!s:.200}") from None
    if decoder.position != len(data):
        is_short = decoder.position > len(data)
        raise RecordError("it is truncated" if is_short else "bytes follow its end")
    return item


class _Limits:
    """Writing and reading count alike, so whatever is written can be read."""

    items = 1

    def admit(self, children: int, depth: int) -> None:
        """Count the children of a list, map or tag that lies at this depth."""
        self.items += children
        if depth >= MAX_DEPTH:
            raise RecordError(f"it is nested more than {MAX_DEPTH} deep")
        if self.items > MAX_ITEMS:
            raise RecordError(f"it holds more than {MAX_ITEMS:,} items")


class _Encoder(_Limits):
    """Holds each array with the bytes that come before it, and the bytes after the last one."""

    def __init__(self) -> None:
        self.arrays: list[tuple[bytearray, Array, np.dtype]] = []
        self.tail = bytearray()

    def add(self, item: Any, depth: int) -> None:
        if item is None or type(item) in (str, int, bool):
            self.tail += _scalar(item)
        elif isinstance(item, dict):
            self.admit(2 * len(item), depth)
            self.tail += _head(MAP, len(item))
            for encoded, key in _sorted_keys(tuple(item)):
                self.tail += encoded
                self.add(item[key], depth + 1)
        elif isinstance(item, (np.ndarray, np.generic)):
            self.add_array(np.asarray(item), depth)
        elif isinstance(item, (list, tuple)):
            self.admit(len(item), depth)
            self.tail += _head(LIST, len(item))
            for entry in item:
                self.add(entry, depth + 1)
        elif isinstance(item, float):
            self.tail += cbor2.dumps(item, canonical=True)
        else:
            self.tail += _scalar.__wrapped__(item)

    def add_array(self, array: Array, depth: int) -> None:
        name, head = _array_head(array.dtype, array.shape)
        if array.size == 0:
            self.add({"type": "empty", "dtype": name, "shape": array.shape}, depth)
        elif name in UNTAGGED:
            native = array.astype(dtype_named(name), copy=False)
            self.add({"type": name, "bits": native.view(f"u{array.itemsize}")}, depth)
        else:
            self.admit(4 + array.ndim, depth + 2)
            self.tail += head
            self.arrays.append((self.tail, array, DTYPES[TAGS[name]]))
            self.tail = bytearray()

    def chunks(self) -> Iterator[Bytes]:
        for before, array, dtype in self.arrays:
            yield before
            yield np.ascontiguousarray(array, dtype).data
        yield self.tail


@functools.lru_cache(maxsize=256, typed=True)
def _scalar(item: Any) -> bytes:
    is_small_integer = isinstance(item, int) and -(2**64) <= item < 2**64
    if not (is_small_integer or item is None or isinstance(item, str)):
        raise TypeError(f"a record cannot hold {item!r:.60}")
    return cbor2.dumps(item)


@functools.lru_cache(maxsize=256)
def _head(major: int, argument: int) -> bytes:
    unsigned = cbor2.dumps(argument)
    return bytes([unsigned[0] | major << 5]) + unsigned[1:]


@functools.lru_cache(maxsize=16)
def _sorted_keys(keys: tuple[Any, ...]) -> list[tuple[bytes, str]]:
    if not all(isinstance(key, str) for key in keys):
        raise TypeError(f"a record's keys are text, got {list(keys)!r:.60}")
    return sorted((_head(TEXT, len(text := key.encode())) + text, key) for key in keys)


@functools.lru_cache(maxsize=256)
def _array_head(dtype: np.dtype, shape: Shape) -> tuple[str, bytes]:
    """The dtype's name and, if it has a tag, all that comes before the elements."""
    if dtype.name not in TAGS and dtype.name not in UNTAGGED:
        raise TypeError(f"a record cannot hold an array of {dtype.name}")
    size = _size(shape) * dtype.itemsize
    if dtype.name in UNTAGGED:
        return dtype.name, b""
    shaped = _head(TAG, SHAPED) + _head(LIST, 2) + cbor2.dumps(shape)
    return dtype.name, shaped + _head(TAG, TAGS[dtype.name]) + _head(BYTES, size)


def _size(shape: Any) -> int:
    if len(shape) > MAX_AXES:
        raise ValueError(f"an array has at most {MAX_AXES} axes, got {len(shape)}")
    for length in shape:
        if type(length) is not int or not 0 <= length < 2**48:
            raise ValueError(f"not a shape: {shape!r:.60}")
    return math.prod(shape)


class _Decoder(_Limits):
    """Reads the part of CBOR that records use. cbor2 would copy the arrays, and has no limits."""

    def __init__(self, data: memoryview, copy: bool) -> None:
        self.data, self.copy, self.position = data, copy, 0

    def item(self, depth: int, is_elements: bool = False) -> Any:
        data, start = self.data, self.position
        first, position = data[start], start + 1
        major, argument = first >> 5, first & 31
        if argument >= 24:
            if argument > 27:
                raise RecordError(f"unsupported CBOR at byte {start}: lengths must be definite")
            position += 1 << (argument - 24)
            argument = int.from_bytes(data[start + 1 : position])
        self.position = position
        if (major == BYTES) != is_elements:
            raise RecordError(f"byte {start}: byte strings and typed-array tags go together")
        if major in (TEXT, BYTES):
            self.position = end = position + argument
            if end > len(data):
                raise RecordError("it is truncated")
            return data[position:end] if is_elements else str(data[position:end], "utf-8")
        if major <= NEGATIVE:
            return argument if major == UNSIGNED else -1 - argument
        if major == LIST:
            self.admit(argument, depth)
            return [self.item(depth + 1) for _ in range(argument)]
        if major == MAP:
            return self.map(argument, depth)
        if major == TAG:
            return self.array(argument, depth)
        if first & 31 in CONSTANTS:
            return CONSTANTS[argument]
        if first & 31 in FLOATS:
            return struct.unpack_from(FLOATS[first & 31], data, start + 1)[0]
        raise RecordError(f"unsupported CBOR at byte {start}")

    def map(self, length: int, depth: int) -> Any:
        self.admit(2 * length, depth)
        entries = {}
        for _ in range(length):
            key = self.item(depth + 1)
            if type(key) is not str or key in entries:
                raise ValueError(f"keys must be text and differ, got {key!r:.60}")
            entries[key] = self.item(depth + 1)
        kind = entries.get("type")
        if type(kind) is str and (kind == "empty" or kind in UNTAGGED):
            return _named_array(kind, entries)
        return entries

    def array(self, tag: int, depth: int) -> Array:
        if tag != SHAPED and tag not in DTYPES:
            raise RecordError(f"the CBOR tag {tag} is not allowed")
        self.admit(1, depth)
        if tag != SHAPED:
            view = np.frombuffer(self.item(depth + 1, True), DTYPES[tag])
            elements = view.copy() if self.copy else view
            done_with(self.data, view.nbytes if self.copy else 0)
            return elements
        shape, elements = self.item(depth + 1)
        if not isinstance(elements, np.ndarray) or elements.size != _size(shape):
            raise ValueError(f"the elements do not fill the shape {shape!r:.60}")
        return elements.reshape(shape)


def _named_array(kind: str, item: dict[str, Any]) -> Array:
    if kind == "empty":
        if _size(item["shape"]) or item["dtype"] not in (*TAGS, *UNTAGGED):
            raise ValueError("not an empty array")
        return np.empty(item["shape"], dtype_named(item["dtype"]))
    dtype = dtype_named(kind)
    if getattr(item["bits"], "dtype", None) != np.dtype(f"u{dtype.itemsize}"):
        raise ValueError(f"the bits of {kind} must be unsigned integers of its size")
    return item["bits"].view(dtype)
