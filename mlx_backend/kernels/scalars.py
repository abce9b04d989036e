"""Numbers that reach a fused kernel as inputs.

`mx.compile` prints a constant into the kernel's source, so each new value would compile a new
kernel, and it fuses a chain of scalar operations into the kernel that uses it, which then redoes
them for every element. It does neither across a view, and a view costs no kernel.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import mlx.core as mx

Scalar = mx.array | float
Literals = dict[tuple[float, mx.Dtype], mx.array]

_literals: ContextVar[Literals] = ContextVar("literals")


def scalar(value: Scalar) -> mx.array:
    """A 0-d array that is computed once, on the current stream, and is no part of any kernel."""
    if isinstance(value, mx.array):
        return mx.as_strided(value, (), ())
    return mx.array([float(value)]).reshape(())


def literal(value: float, dtype: mx.Dtype = mx.float32) -> mx.array:
    """A fixed number for a kernel that may run on any CPU stream.

    `mx.compile` merges equal constants even across streams, and a kernel on the second stream
    then reads its constant as a strided array from the first. So there it becomes an input.
    """
    if mx.default_device() != mx.cpu:
        return mx.array(value, dtype)
    made = _literals.get({})
    if (value, dtype) not in made:
        made[value, dtype] = mx.array([value], dtype).reshape(())
    return made[value, dtype]


@contextmanager
def sharing_literals(made: Literals) -> Iterator[None]:
    """A block in which equal literals are one array, which is kept in `made`."""
    token = _literals.set(made)
    try:
        yield
    finally:
        _literals.reset(token)


def bias_correction(beta: float, t: mx.array) -> mx.array:
    """1 − beta^t. Subtracting the power would lose up to three of float32's seven digits."""
    return -mx.expm1(t * scalar(math.log(beta) if beta else -math.inf))


def decayed_rate(lr: mx.array, lr_decay: float, t: mx.array) -> mx.array:
    """lr / (1 + (t − 1) · lr_decay)"""
    return scalar(lr / (1 + (t - 1) * scalar(lr_decay))) if lr_decay else lr


def average(name: str, beta: float) -> dict[str, Scalar]:
    """The two weights of a moving average. 1 − beta is formed before it is rounded to float32."""
    return {name: beta, f"{name}_rest": 1 - beta}
