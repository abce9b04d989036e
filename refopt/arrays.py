"""Array types, and the marks that say what a field of a state holds."""

import enum
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

# Not `NDArray`, which NumPy 2.5 makes an alias that validation cannot see through.
Array = np.ndarray[Any, np.dtype[Any]]
Shape = tuple[int, ...]


class Kind(enum.Enum):
    """What an array of a state holds, which decides how it may be stored."""

    FIRST_MOMENT = "an average that may be stored in fewer bits"
    SECOND_MOMENT = "likewise, but it ends up under a division and so is never rounded to zero"
    WEIGHTS = "a point that starts as the parameter, and keeps all its bits"
    EXACT = "anything else, of any shape; it keeps all its bits"
    TREE_VALUE = "one number that all parameters of the rule share"


FirstMoment = Annotated[Array, Kind.FIRST_MOMENT]
SecondMoment = Annotated[Array, Kind.SECOND_MOMENT]
Weights = Annotated[Array, Kind.WEIGHTS]
Exact = Annotated[Array, Kind.EXACT]
TreeValue = Annotated[Array, Kind.TREE_VALUE]
MARKS = ("FirstMoment", "SecondMoment", "Weights", "Exact", "TreeValue")

FLOATS = ("float64", "float32", "bfloat16", "float16")
LEAST_DIVISOR = 2.0**-511  # the square of anything smaller underflows


def dtype_named(name: str) -> np.dtype:
    """NumPy's dtype of this name, or ml_dtypes' bfloat16."""
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # it takes longer to load than all the rest of refopt

    return np.dtype(ml_dtypes.bfloat16)


def as_floats(name: str, value: Any) -> Array:
    """`value` as an array, or a TypeError that names it if it holds no floats."""
    array = np.asanyarray(value)
    if array.dtype.name not in FLOATS:
        raise TypeError(f"{name} has dtype {array.dtype}; expected one of {', '.join(FLOATS)}")
    return array


def as_pairs(z: Array) -> Array:
    """Complex numbers as (re, im) along a new last axis."""
    return np.stack([np.real(z), np.imag(z)], axis=-1)


def from_pairs(pairs: Array) -> Array:
    """The inverse of `as_pairs`, for float32 and float64."""
    return np.ascontiguousarray(pairs).view(np.result_type(pairs, np.complex64))[..., 0]


def filled(shape: Sequence[int], value: float) -> Array:
    """An array with one value everywhere. It is read-only and takes no memory."""
    return np.broadcast_to(np.float64(value), tuple(shape))


def zeros(shape: Sequence[int]) -> Array:
    """Where a moment starts."""
    return filled(shape, 0.0)


def dot(a: Array, b: Array) -> Array:
    """⟨a, b⟩ over the last axis, which is kept so that the result broadcasts."""
    return np.sum(a * b, axis=-1, keepdims=True)


def norm(a: Array) -> Array:
    """‖a‖ over the last axis, which is kept."""
    return np.sqrt(dot(a, a))


def floored(divisor: Array) -> Array:
    """The divisor, but never 0. Even with eps = 0, a zero gradient then gives a zero step."""
    return np.where(divisor < LEAST_DIVISOR, LEAST_DIVISOR, divisor)


def ratio(a: Array | float, b: Array, at_zero: float) -> Array:
    """a / b, and the limit `at_zero` where b is 0."""
    return np.where(b == 0, at_zero, a / np.where(b == 0, 1.0, b))
