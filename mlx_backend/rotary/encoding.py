"""The module that stands where `nn.RoPE` does. A GPU runs its kernel, and a CPU its graph."""

from collections.abc import Mapping
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn

import refopt
from mlx_backend.kernels import device
from mlx_backend.rotary.angles import cos_and_sin, speeds_of, turned
from mlx_backend.rotary.kernel import rotation
from mlx_backend.rotary.turning import Turning, at_length
from refopt.arrays import Array
from refopt.records.files import FilePath, blaming, read_item
from refopt.records.items import Precision


class RotaryEncoding(nn.Module):
    """`refopt.RotaryEncoding` as a module that stands where `nn.RoPE` does. Same arguments.

    It has no parameters, so neither training nor `set_dtype` touches its tables.

    Attributes:
        spec: The reference's encoding, which holds the settings and is what gets saved.
    """

    spec: refopt.RotaryEncoding

    def __init__(self, dims: int, **settings: Any) -> None:
        super().__init__()
        self._adopt(refopt.RotaryEncoding(dims, **settings))

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], *, layer_type: str | None = None, **options: Any
    ) -> Self:
        """From the dict in a Hugging Face `config.json`. See `refopt.RotaryEncoding`."""
        return cls.from_spec(
            refopt.RotaryEncoding.from_config(config, layer_type=layer_type, **options)
        )

    @classmethod
    def from_spec(cls, spec: refopt.RotaryEncoding) -> Self:
        """The module for an encoding of the reference, such as a loaded one."""
        return cls(2, pairing=spec.pairing, max_sequence_length=1)._adopt(spec.copy())

    @classmethod
    def from_item(cls, item: Any) -> Self:
        """The module that `into_item` made this item from, in either package."""
        return cls.from_spec(refopt.RotaryEncoding.from_item(item))

    def _adopt(self, spec: refopt.RotaryEncoding) -> Self:
        self.spec = spec
        # Held outside the module's dict: they are constants, and no part of `model.state`.
        vars(self)["_turning"] = Turning.of(spec)
        vars(self)["_within_context"] = self._turning._replace(length_scaling=None)
        vars(self)["_speeds"] = speeds_of(spec.theta, self._turning.exact)
        positions = mx.arange(len(spec.freq_complex), dtype=mx.int64) + mx.array(spec.start_offset)
        factor = mx.array(spec.attention_factor)
        vars(self)["_table"] = _turns(positions[:, None], self._speeds, factor)
        mx.eval(self._table)
        return self

    def __call__(
        self, x: mx.array, offset: int | mx.array = 0, *, positions: mx.array | None = None
    ) -> mx.array:
        """x with its first row at the position `offset`, or at one offset per batch row.

        `positions` replaces 0, 1, 2, … as what is added to the offset. Its shape is [rows] or
        [batch, rows]. With `axes`, it has one more axis in front, for the coordinates.
        """
        spec = self.spec
        if not mx.issubdtype(x.dtype, mx.floating):
            raise TypeError(f"x has dtype {x.dtype}; expected floats")
        offsets = offset if isinstance(offset, mx.array) else mx.array(offset)
        spec.check_call(x.shape, offsets.shape, mx.issubdtype(offsets.dtype, mx.integer))
        if positions is not None:
            return self._at_positions(x, offsets, mx.array(positions))
        turning, rows, known = self._turning, x.shape[-2], isinstance(offset, int)
        if turning.length_scaling and known and offset + rows <= turning.length_scaling.context:
            turning = self._within_context
        if (y := _by_kernel(x, turning, offsets, listed=False)) is not None:
            return y
        row = offset - spec.start_offset if known and not turning.length_scaling else -1
        if row >= 0 and row + rows <= len(spec.freq_complex):
            cos, sin = (table[row : row + rows] for table in self._table)
            return _rotate(x, cos, sin, spec.pairing, spec.side)
        speeds, factor = self._reaching(turning, offsets, rows)
        return _rotate_from(x, offsets, speeds, factor, spec.pairing, spec.side)

    def _at_positions(self, x: mx.array, offsets: mx.array, positions: mx.array) -> mx.array:
        spec, integers = self.spec, mx.issubdtype(positions.dtype, mx.integer)
        shape = spec.shape_of_positions(x.shape, positions.shape, integers)
        positions = _starts(offsets, x.ndim) + positions.astype(mx.int64).reshape(shape)
        if (y := _by_kernel(x, self._turning, positions, listed=True)) is not None:
            return y
        by_pair = mx.moveaxis(positions, 0, -1)[..., mx.array(spec.axes or [0])]
        speeds, factor = self._reaching(self._turning, positions, 1)
        return _rotate_at(x, by_pair, speeds, factor, spec.pairing, spec.side)

    def _reaching(self, turning: Turning, starts: mx.array, rows: int) -> tuple[mx.array, mx.array]:
        """The speeds and the attention factor for so many rows from each of these positions."""
        if turning.length_scaling and starts.size:
            return at_length(turning, starts.max().astype(mx.int64) + rows)
        return self._speeds, mx.array(turning.attention_factor)

    @property
    def theta(self) -> Array:
        """The frequencies, as NumPy's float64."""
        return self.spec.theta

    @property
    def start_offset(self) -> int:
        """The position of the table's first row."""
        return self.spec.start_offset

    @property
    def freq_complex(self) -> mx.array:
        """The table, [max_sequence_length, dims, 2]: each channel's cosine and sine."""
        turns = mx.stack(list(self._table), axis=-1) / self.spec.attention_factor
        return mx.repeat(turns, 2, 1) if self.spec.pairing == "adjacent" else mx.tile(turns, (2, 1))

    def shift(self, start: int) -> Self:
        """Move the table, in place, to begin at this position. No result changes."""
        return self._adopt(self.spec.shift(start))

    def reset(self) -> Self:
        """Move the table back to position 0."""
        return self.shift(0)

    def copy(self) -> Self:
        """An equal module that shares nothing that can change."""
        other = self.from_spec(self.spec)
        other.train(self.training)
        return other

    def into_item(self, precision: Precision | None = None) -> dict[str, Any]:
        """The plain item of the reference's encoding. See `refopt.into_item`."""
        return self.spec.copy().into_item(precision)

    def recorded(self) -> refopt.RotaryEncoding:
        """What `refopt.save` writes for this module."""
        return self.spec

    def save(self, path: FilePath) -> None:
        """Write the frequencies, the table and its position."""
        refopt.save(path, self)

    def load(self, path: FilePath) -> Self:
        """Become the encoding in this file."""
        with blaming(path):
            return self._adopt(refopt.RotaryEncoding.from_item(read_item(path)))

    def _extra_repr(self) -> str:
        return self.spec.summary()


def _by_kernel(x: mx.array, turning: Turning, places: mx.array, listed: bool) -> mx.array | None:
    """x rotated from these offsets, or at these `listed` positions, if there is a kernel for it."""
    # A CPU's kernel would have to wait for x, in the middle of a model's graph.
    here = device.current()
    launcher = None if here.is_cpu or not x.size else here.launcher_for([x, places])
    rotate = launcher and rotation(
        launcher, turning, x.shape, x.dtype, places.size, places.dtype, listed
    )
    return rotate(x, places.reshape(-1)) if rotate else None


def _starts(offsets: mx.array, rank: int) -> mx.array:
    """The offsets, shaped to broadcast against the rows of an x of this rank."""
    return offsets.astype(mx.int64).reshape(offsets.shape + (1,) * (rank - 2) * offsets.ndim)


def _turns(positions: mx.array, speeds: mx.array, factor: mx.array) -> tuple[mx.array, mx.array]:
    """The cosine and sine of each pair's angle, times the attention factor."""
    cos, sin = cos_and_sin(positions, speeds)
    return factor * cos, factor * sin


@mx.compile
def _rotate_from(
    x: mx.array, offsets: mx.array, speeds: mx.array, factor: mx.array, pairing: str, side: str
) -> mx.array:
    positions = _starts(offsets, x.ndim) + mx.arange(x.shape[-2])
    return _rotate(x, *_turns(positions[..., None], speeds, factor), pairing, side)


@mx.compile
def _rotate_at(
    x: mx.array, by_pair: mx.array, speeds: mx.array, factor: mx.array, pairing: str, side: str
) -> mx.array:
    return _rotate(x, *_turns(by_pair, speeds, factor), pairing, side)


@mx.compile
def _rotate(x: mx.array, cos: mx.array, sin: mx.array, pairing: str, side: str) -> mx.array:
    """One kernel over x, x with the channels of each pair exchanged, and two small tables."""
    pairs, still = cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]
    first = still if side == "last" else 0
    axis, split = (-1, (pairs, 2)) if pairing == "adjacent" else (-2, (2, pairs))
    turning = mx.unflatten(x[..., first : first + 2 * pairs], -1, split)
    exchanged = turning[..., ::-1] if axis == -1 else turning[..., ::-1, :]
    y = turned(turning, exchanged, mx.expand_dims(cos, axis), mx.stack([-sin, sin], axis=axis))
    y = y.flatten(-2)
    if not still:
        return y
    return mx.concatenate([x[..., :first], y] if first else [y, x[..., 2 * pairs :]], axis=-1)
