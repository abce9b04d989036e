"""Names of dtypes, and conversions between MLX's arrays and NumPy's."""

import mlx.core as mx
import numpy as np

from refopt.arrays import Array, Shape, dtype_named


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
    if array.dtype.name == "bfloat16":
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    return mx.array(array, mx.float64 if float64 and array.dtype == np.float64 else None)
