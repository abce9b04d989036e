"""Says where the kernels of an elementwise computation end.

`mx.compile` builds a kernel by walking back from a result, eleven operations deep. It takes in an
operation once it has taken all that use it, and an intermediate result comes out of the same
kernel only if the walk passes it.
"""

import functools
from collections.abc import Sequence

import mlx.core as mx

from mlx_backend.kernels.scalars import literal


def apart(a: mx.array) -> mx.array:
    """The same array, computed in a kernel of its own. Nothing fuses across a view."""
    return a.reshape(1, *a.shape).reshape(a.shape)


def slices(a: mx.array, count: int, axis: int) -> list[mx.array]:
    """About equal parts. `mx.split` is fewer nodes, but `mx.compile` crashes on two equal ones."""
    before, length = (slice(None),) * (axis % a.ndim), a.shape[axis]
    return [a[*before, length * i // count : length * (i + 1) // count] for i in range(count)]


def in_one_kernel(result: mx.array, stages: Sequence[mx.array]) -> mx.array:
    """The result, with a short way back to each stage on a branch that is never taken.

    The stages have its shape, and come in the order in which they were computed.
    """
    if not stages:
        return result
    half = len(stages) // 2
    branch = _chain(stages[half:]) + _chain(stages[:half]) if half else _chain(stages)
    return mx.where(literal(True, mx.bool_), result, branch.astype(result.dtype))


def _chain(stages: Sequence[mx.array]) -> mx.array:
    """c + (b + −a). The walk has not met a's user while it is under b or c, so a waits for it."""
    return functools.reduce(lambda earlier, stage: stage + earlier, stages[1:], -stages[0])
