"""Rotary encoding in one dispatch, which reads x where it lies and works out its own angles."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_backend.kernels.generator.kernel import Arrays, Inputs, Kernel, Operand, Position, Role
from mlx_backend.kernels.launchers.launcher import Launcher
from mlx_backend.kernels.launchers.transformations import as_linear_map
from mlx_backend.kernels.self_check import checked_launch
from mlx_backend.rotary.angles import cos_and_sin, speeds_of, turned
from refopt.arrays import Shape


class Turning(NamedTuple):
    """What the kernel needs of an encoding."""

    theta: tuple[float, ...]
    pairing: str
    exact: bool
    attention_factor: float


@functools.lru_cache(maxsize=64)
def rotation(
    launcher: Launcher, turning: Turning, shape: Shape, dtype: Any, offsets: int, offset_dtype: Any
) -> Callable[[mx.array, mx.array], mx.array] | None:
    """A function of x and of a vector of offsets, or None if there is no kernel for them."""
    theta, pairing, exact, attention_factor = turning
    kernel = _kernel(2 * len(theta), pairing, exact, shape[-1], dtype, offset_dtype)
    launch = checked_launch(launcher, kernel, [shape])
    if launch is None:
        return None
    lengths = mx.array([shape[-2], math.prod(shape[:-1]) // offsets], mx.uint32)
    constants = {"lengths": lengths, "factor": mx.array(attention_factor)}
    by_channel = _by_channel(np.array(theta), pairing, shape[-1])
    speeds = {sign: speeds_of(sign * by_channel, exact) for sign in (1, -1)}

    def rotate(x: mx.array, offsets: mx.array, sign: int = 1) -> mx.array:
        return launch(constants | {"x": [x], "offsets": offsets, "speeds": speeds[sign]})["x"][0]

    # The transpose of a rotation is the rotation back, so the gradient is one dispatch too.
    back = functools.partial(rotate, sign=-1)
    linear = rotate if launcher.only_counts else as_linear_map(rotate, back)
    return mx.compile(linear) if launcher.traceable else linear


def _by_channel(theta: Any, pairing: str, width: int) -> Any:
    """Each channel's frequency. The first of a pair turns the other way, to negate its sine."""
    both = np.stack([-theta, theta], axis=1 if pairing == "adjacent" else 0).ravel()
    return np.pad(both, (0, width - both.size))


@functools.lru_cache(maxsize=64)
def _kernel(
    dims: int, pairing: str, exact: bool, width: int, dtype: mx.Dtype, offset_dtype: mx.Dtype
) -> Kernel:
    def function(inputs: Arrays, at: Position) -> Arrays:
        x, column = inputs["x"], mx.arange(width)
        positions, rows_per_offset = inputs["lengths"][0], inputs["lengths"][1]
        start = inputs["offsets"][at.row // rows_per_offset].astype(mx.int64)
        cos, sin = cos_and_sin(start + at.row % positions, inputs["speeds"][column])
        half = mx.where(column < dims // 2, dims // 2, -dims // 2)
        other = mx.where(column < dims, column ^ 1 if pairing == "adjacent" else column + half, 0)
        partner, factor = mx.take_along_axis(x, other[None], axis=-1), inputs["factor"]
        return {"x": mx.where(column < dims, turned(x, partner, factor * cos, factor * sin), x)}

    def example(rng: np.random.Generator, shapes: list[Shape]) -> Inputs:
        theta = _by_channel(rng.uniform(0, 1, dims // 2), pairing, width)
        return {
            "x": [mx.array(rng.standard_normal(shape[::-1])).astype(dtype).T for shape in shapes],
            "offsets": mx.array(rng.integers(0, 100, shapes[0][0])).astype(offset_dtype),
            "speeds": speeds_of(theta, exact),
            "lengths": mx.array([2, 2], mx.uint32),
            "factor": mx.array(1.25),
        }

    operands = {
        "x": Operand(Role.SEPARATE, dtype, strided=True),
        "offsets": Operand(Role.TABLE, offset_dtype, (), strided=True),
        "speeds": Operand(Role.TABLE, mx.uint64 if exact else mx.float32, ()),
        "lengths": Operand(Role.TABLE, mx.uint32, ()),
        "factor": Operand(Role.TABLE, mx.float32),
    }
    return Kernel("rotary", function, operands, width, example, whole_rows=True)
