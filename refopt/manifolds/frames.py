"""What Stiefel and Grassmann share. A frame is a matrix with orthonormal columns."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast

import numpy as np

from refopt.arrays import Array, Shape
from refopt.manifolds.matrices import frobenius, svd
from refopt.validation import Range

Map = TypeVar("Map", bound=Callable[..., Any])
MaxStep = Annotated[float, Range(0, 101, open=True)]


def also_wide(method: Map) -> Map:
    """Extends a map from tall matrices to wide ones, which stand for their transposes."""

    @functools.wraps(method)
    def either(manifold: Any, *arrays: Any, **named: Any) -> Any:
        shape = (*arrays, *named.values())[0].shape
        if len(shape) < 2:
            raise ValueError(f"{type(manifold).__name__} needs matrices, got shape {shape}")
        if shape[-2] >= shape[-1]:
            return method(manifold, *arrays, **named)
        turned = {name: a.swapaxes(-1, -2) for name, a in named.items()}
        return method(manifold, *(a.swapaxes(-1, -2) for a in arrays), **turned).swapaxes(-1, -2)

    return cast(Map, either)


def tie_breaker(shape: Shape) -> Array:
    """A fixed matrix with no pattern and a norm of about 1/2, for choosing among equal answers."""
    rows, columns = shape[-2:]
    counts = np.arange(1.0, rows * columns + 1).reshape(rows, columns)
    return np.cos(counts**2) / np.sqrt(8 * rows)


def nearest_frame(a: Array) -> Array:
    """The polar factor of a tall matrix: A with all its singular values set to 1.

    Without full rank, many frames are equally near. The missing directions are then taken from a
    fixed matrix close to the identity, and a matrix of zeros gives the identity itself.
    """
    identity = np.eye(*a.shape[-2:])
    left, values, right = svd(np.where(np.all(a == 0, (-2, -1), keepdims=True), identity, a))
    present = values > 1e-14 * values[..., :1]
    if present.all():
        return left @ right
    known = left * present @ right
    spare = identity + tie_breaker(a.shape)
    spare = spare - known @ (known.mT @ spare)
    left, _, right = svd(known + spare - spare @ (known.mT @ known))
    return np.where(np.all(present, -1, keepdims=True), known, left @ right)


def shortened(u: Array, limit: float) -> Array:
    """U, scaled down if its Frobenius norm is above the limit."""
    return u * (limit / np.maximum(frobenius(u), limit))


def is_frame(x: Array, slack: float) -> Array:
    """For each matrix, whether its columns are orthonormal, or its rows if it is wide."""
    gram = x.mT @ x if x.shape[-2] >= x.shape[-1] else x @ x.mT
    return np.all(np.abs(gram - np.eye(gram.shape[-1])) <= slack, axis=(-2, -1))
