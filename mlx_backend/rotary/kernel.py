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
from mlx_backend.rotary.turning import Turning, at_length
from refopt.arrays import Array, Shape


@functools.lru_cache(maxsize=64)
def rotation(
    launcher: Launcher,
    turning: Turning,
    shape: Shape,
    dtype: Any,
    places: int,
    place_dtype: Any,
    listed: bool,
) -> Callable[[mx.array, mx.array], mx.array] | None:
    """A function of x and of a vector of `places` integers, or None if there is no kernel for them.

    The integers are offsets. If `listed`, they are every position, as [coordinates, batch, rows].
    """
    theta, width, rows = np.array(turning.theta), shape[-1], shape[-2]
    first = width - 2 * len(theta) if turning.side == "last" else 0
    layout = _Layout(2 * len(theta), turning.pairing, first, width)
    kernel = _kernel(layout, turning.exact, dtype, place_dtype, listed)
    launch = checked_launch(launcher, kernel, [shape])
    if launch is None:
        return None
    axes = np.array(turning.axes or [0] * len(theta))
    batch = places // (rows * (int(axes.max()) + 1)) if listed else places
    constants = {"lengths": mx.array([rows, math.prod(shape[:-1]) // batch], mx.uint32)}
    if listed:
        constants["skips"] = mx.array(abs(layout.by_channel(axes)) * batch * rows, mx.uint32)
    usual_factor = mx.array(turning.attention_factor)
    usual = {sign: speeds_of(layout.by_channel(theta, sign), turning.exact) for sign in (1, -1)}

    def rotate(x: mx.array, places: mx.array, sign: int = 1) -> mx.array:
        speeds, factor = usual[sign], usual_factor
        if turning.length_scaling:
            length = places.max().astype(mx.int64) + (1 if listed else rows)
            arrange = functools.partial(layout.by_channel, sign=sign)
            speeds, factor = at_length(turning, length, arrange)
        inputs = {"x": [x], "places": places, "speeds": speeds, "factor": factor}
        return launch(constants | inputs)["x"][0]

    # The transpose of a rotation is the rotation back, so the gradient is one dispatch too.
    back = functools.partial(rotate, sign=-1)
    linear = rotate if launcher.only_counts else as_linear_map(rotate, back)
    return mx.compile(linear) if launcher.traceable else linear


class _Layout(NamedTuple):
    """`dims` channels turn, from the channel `first` on, in a row of `width`."""

    dims: int
    pairing: str
    first: int
    width: int

    def by_channel(self, by_pair: Array, sign: int = 1) -> Array:
        """Each channel's value. The first of a pair turns the other way, to negate its sine."""
        both = np.stack([-by_pair, by_pair], axis=1 if self.pairing == "adjacent" else 0).ravel()
        return np.pad(sign * both, (self.first, self.width - self.first - self.dims))

    def partners(self, column: mx.array) -> tuple[mx.array, mx.array]:
        """Whether each channel turns, and the other channel of its pair."""
        dims, channel = self.dims, column - self.first if self.first else column
        half = mx.where(channel < dims // 2, dims // 2, -dims // 2)
        other = channel ^ 1 if self.pairing == "adjacent" else channel + half
        turns, other = (channel >= 0, other + self.first) if self.first else (channel < dims, other)
        return turns, mx.where(turns, other, 0)


@functools.lru_cache(maxsize=64)
def _kernel(
    layout: _Layout, exact: bool, dtype: mx.Dtype, place_dtype: mx.Dtype, listed: bool
) -> Kernel:
    def function(inputs: Arrays, at: Position) -> Arrays:
        x, column = inputs["x"], mx.arange(layout.width)
        rows, rows_per_batch_row = inputs["lengths"][0], inputs["lengths"][1]
        batch_row, row = at.row // rows_per_batch_row, at.row % rows
        if listed:
            position = inputs["places"][inputs["skips"][column] + batch_row * rows + row]
        else:
            position = inputs["places"][batch_row].astype(mx.int64) + row
        cos, sin = cos_and_sin(position, inputs["speeds"][column])
        turns, other = layout.partners(column)
        partner, factor = mx.take_along_axis(x, other[None], axis=-1), inputs["factor"]
        return {"x": mx.where(turns, turned(x, partner, factor * cos, factor * sin), x)}

    def example(rng: np.random.Generator, shapes: list[Shape]) -> Inputs:
        theta = layout.by_channel(rng.uniform(0, 1, layout.dims // 2))
        skips = {"skips": mx.array(rng.integers(0, 3, layout.width), mx.uint32)} if listed else {}
        return skips | {
            "x": [mx.array(rng.standard_normal(shape[::-1])).astype(dtype).T for shape in shapes],
            "places": mx.array(rng.integers(0, 100, shapes[0][0] + 2)).astype(place_dtype),
            "speeds": speeds_of(theta, exact),
            "lengths": mx.array([2, 2], mx.uint32),
            "factor": mx.array(1.25),
        }

    operands = {
        "x": Operand(Role.SEPARATE, dtype, strided=True),
        "places": Operand(Role.TABLE, place_dtype, (), strided=True),
        "speeds": Operand(Role.TABLE, mx.uint64 if exact else mx.float32, ()),
        "lengths": Operand(Role.TABLE, mx.uint32, ()),
        "factor": Operand(Role.TABLE, mx.float32),
    }
    if listed:  # how far into `places` each channel finds its coordinate
        operands["skips"] = Operand(Role.TABLE, mx.uint32, ())
    return Kernel("rotary", function, operands, layout.width, example, whole_rows=True)
