"""What Shampoo and SOAP share: a parameter seen as matrices, with statistics for each side."""

import math
from typing import Any, NamedTuple

import numpy as np

from refopt.arrays import Array, Shape, zeros


class Layout(NamedTuple):
    """A parameter as a stack of matrices.

    Attributes:
        sides: The length of each side that is preconditioned: "left" for the rows, and "right"
            for the columns.
    """

    stack: Shape
    rows: int
    columns: int
    sides: dict[str, int]

    @property
    def shape(self) -> Shape:
        """That of the stack of matrices."""
        return (*self.stack, self.rows, self.columns)


def layout_of(rule: Any, shape: Shape) -> Layout:
    """After `batch_axes` axes of the stack, one axis is the rows and all others are the columns.

    A stack never takes the last two axes. A vector is one column.
    """
    first = max(0, min(rule.batch_axes, len(shape) - 2))
    rows, columns = math.prod(shape[first : first + 1]), math.prod(shape[first + 1 :])
    sides = {"left": rows, "right": columns} if len(shape) > 1 else {}
    if len(shape) == 1 and rule.precondition_vectors:
        sides = {"left": rows}
    short = {side: n for side, n in sides.items() if n <= rule.max_precondition_dim}
    return Layout(shape[:first], rows, columns, short if math.prod(shape) else {})


def first_matrices(layout: Layout, name: str) -> dict[str, Any]:
    """For each side, statistics that are zero, and under `name` the identity."""
    matrices = {}
    for side, n in layout.sides.items():
        # As windows on one row, the identity takes as little memory as the zeros do.
        identity = np.lib.stride_tricks.sliding_window_view(np.eye(1, 2 * n - 1, n - 1)[0], n)[::-1]
        matrices[f"{side}_statistics"] = zeros((*layout.stack, n, n))
        matrices[f"{side}_{name}"] = np.broadcast_to(identity, (*layout.stack, n, n))
    return matrices


def is_turn(t: int, period: int) -> bool:
    """Whether step t is the first, or a whole number of periods after it."""
    return (t - 1) % period == 0


def accumulated(
    left: Array | None, right: Array | None, g: Array, kept: float, gain: float
) -> tuple[Array | None, Array | None]:
    """kept · L + gain · g·gᵀ and kept · R + gain · gᵀ·g. A side that is None stays so."""
    return (
        None if left is None else kept * left + gain * (g @ g.mT),
        None if right is None else kept * right + gain * (g.mT @ g),
    )


def between(left: Array | None, a: Array, right: Array | None) -> Array:
    """left · a · right, where None stands for the identity."""
    a = a if left is None else left @ a
    return a if right is None else a @ right


def eigenpairs(a: Array) -> tuple[Array, Array]:
    """The eigenvalues as a falling row, and the eigenvectors as columns. Both may be NaN."""
    is_finite = np.isfinite(a).all(axis=(-2, -1), keepdims=True)
    values, vectors = np.linalg.eigh(np.where(is_finite, a, 0))  # which raises for a NaN
    values, vectors = values[..., None, ::-1], vectors[..., ::-1]
    return np.where(is_finite, values, np.nan), np.where(is_finite, vectors, np.nan)
