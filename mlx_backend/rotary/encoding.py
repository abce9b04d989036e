"""The module that stands where `nn.RoPE` does. A GPU runs its kernel, and a CPU its graph."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn

import refopt
from mlx_backend.kernels import device
from mlx_backend.rotary.angles import cos_and_sin, speeds_of, turned
from mlx_backend.rotary.kernel import Turning, rotation
from refopt.arrays import Array
from refopt.records.files import FilePath, blaming, read_item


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
    def from_config(cls, config: Mapping[str, Any], **options: Any) -> Self:
        """From the dict in a Hugging Face `config.json`."""
        return cls.from_spec(refopt.RotaryEncoding.from_config(config, **options))

    @classmethod
    def from_spec(cls, spec: refopt.RotaryEncoding) -> Self:
        """The module for an encoding of the reference, such as a loaded one."""
        return cls(2, pairing=spec.pairing, max_sequence_length=1)._adopt(copy.copy(spec))

    def _adopt(self, spec: refopt.RotaryEncoding) -> Self:
        self.spec = spec
        exact = spec.angles == "exact"
        # Held outside the module's dict: they are constants, and no part of `model.state`.
        vars(self)["_turning"] = Turning(
            tuple(spec.theta), spec.pairing, exact, spec.attention_factor
        )
        vars(self)["_speeds"] = speeds_of(spec.theta, exact)
        positions = mx.arange(len(spec.freq_complex), dtype=mx.int64) + mx.array(spec.start_offset)
        vars(self)["_table"] = _turns(positions, self._speeds, mx.array(spec.attention_factor))
        mx.eval(self._table)
        return self

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        """x with its first row at the position `offset`, or at one offset per batch row."""
        spec = self.spec
        if not mx.issubdtype(x.dtype, mx.floating):
            raise TypeError(f"x has dtype {x.dtype}; expected floats")
        offsets = offset if isinstance(offset, mx.array) else mx.array(offset)
        spec.check_call(x.shape, offsets.shape, mx.issubdtype(offsets.dtype, mx.integer))
        if (y := self._by_kernel(x, offsets)) is not None:
            return y
        row = offset - spec.start_offset if isinstance(offset, int) else -1
        if row >= 0 and row + x.shape[-2] <= len(spec.freq_complex):
            cos, sin = (table[row : row + x.shape[-2]] for table in self._table)
            return _rotate(x, cos, sin, spec.pairing)
        return _rotate_at(x, offsets, self._speeds, mx.array(spec.attention_factor), spec.pairing)

    def _by_kernel(self, x: mx.array, offsets: mx.array) -> mx.array | None:
        # A CPU's kernel would have to wait for x, in the middle of a model's graph.
        here = device.current()
        launcher = None if here.is_cpu or not x.size else here.launcher_for([x, offsets])
        rotate = launcher and rotation(
            launcher, self._turning, x.shape, x.dtype, offsets.size, offsets.dtype
        )
        return rotate(x, offsets.reshape(-1)) if rotate else None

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
        return f"{self.spec.dims}, pairing={self.spec.pairing!r}"


def _turns(positions: mx.array, speeds: mx.array, factor: mx.array) -> tuple[mx.array, mx.array]:
    """The cosine and sine of each pair's angle, times the attention factor."""
    cos, sin = cos_and_sin(positions[..., None], speeds)
    return factor * cos, factor * sin


@mx.compile
def _rotate_at(
    x: mx.array, offsets: mx.array, speeds: mx.array, factor: mx.array, pairing: str
) -> mx.array:
    shape = offsets.shape + (1,) * (x.ndim - 2) * offsets.ndim
    positions = offsets.astype(mx.int64).reshape(shape) + mx.arange(x.shape[-2])
    return _rotate(x, *_turns(positions, speeds, factor), pairing)


@mx.compile
def _rotate(x: mx.array, cos: mx.array, sin: mx.array, pairing: str) -> mx.array:
    """One kernel over x, x with the channels of each pair exchanged, and two small tables."""
    pairs = cos.shape[-1]
    axis, split = (-1, (pairs, 2)) if pairing == "adjacent" else (-2, (2, pairs))
    turning = mx.unflatten(x[..., : 2 * pairs], -1, split)
    exchanged = turning[..., ::-1] if axis == -1 else turning[..., ::-1, :]
    y = turned(turning, exchanged, mx.expand_dims(cos, axis), mx.stack([-sin, sin], axis=axis))
    y = y.flatten(-2)
    return y if y.shape == x.shape else mx.concatenate([y, x[..., 2 * pairs :]], axis=-1)
