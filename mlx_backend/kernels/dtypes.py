"""Names of dtypes, and conversions between MLX's arrays and NumPy's."""

import mlx.core as mx
import numpy as np

from refopt.arrays import Array, Shape, dtype_named
from refopt.records.mapped import PIECE, done_with


def dtype_name(dtype: mx.Dtype) -> str:
    """Such as "float32"."""
    return str(dtype).removeprefix("mlx.core.")


def widened(a: mx.array) -> mx.array:
    """In float32, unless it has more."""
    return a if a.dtype == mx.float64 else a.astype(mx.float32)


def to_numpy(array: mx.array) -> Array:
    """A view of the array's memory, which keeps its values whatever is done to the array."""
    if array.dtype == mx.bfloat16:
        return np.asarray(array.view(mx.uint16)).view(dtype_named("bfloat16"))
    # A handle of its own keeps MLX from reusing the buffer after `array *= 2`.
    return np.asarray(array.astype(array.dtype))


def blank(shape: Shape, dtype: mx.Dtype) -> mx.array:
    """Zeros that have their memory at once, and so belong to no graph and no stream."""
    return mx.array(np.zeros(shape, dtype_named(dtype_name(dtype))), dtype)


def from_numpy(array: Array, float64: bool = False) -> mx.array:
    """A copy. Float64, which Metal lacks, becomes float32 unless it is asked for."""
    if array.dtype.type.__name__ == "bfloat16":  # `dtype.name` is slower than a small copy
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    return mx.array(array, mx.float64 if float64 and array.dtype == np.float64 else None)


def from_file(array: Array, float64: bool = False) -> mx.array:
    """`from_numpy` for a load, which must hold neither the file nor what it replaces in memory."""
    if array.nbytes > 2 * PIECE:
        mx.clear_cache()
        return _in_pieces(array, float64)
    cached = mx.get_cache_memory()
    copy = from_numpy(array, float64)
    # MLX keeps freed buffers. Using them again is fast, but those that do not fit must go.
    if array.size and 0 < cached <= mx.get_cache_memory():
        mx.clear_cache()
    done_with(array, array.nbytes)
    return copy


def _in_pieces(array: Array, float64: bool) -> mx.array:
    # No axis of MLX's has 2³¹ elements.
    rows = array.reshape(-1, array.shape[-1] if array.size >= 2**31 else 1)
    with mx.stream(mx.cpu):
        copy = mx.zeros(rows.shape, from_numpy(rows[:1], float64).dtype)
        for start in range(0, len(rows), count := max(PIECE // rows[0].nbytes, 1)):
            copy[start : start + count] = from_numpy(rows[start : start + count], float64)
            mx.eval(copy)
            done_with(array, PIECE)
        mx.eval(copy := copy.reshape(array.shape))
    return copy
