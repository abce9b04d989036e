"""Rotary position encoding whose angles are exact at any position, without float64.

Each frequency is held as a 64-bit fraction of a turn. Its product with a position wraps around
just where whole turns drop out, and the top 32 bits are the angle that is left.
"""

import copy
import math
from collections.abc import Mapping
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import refopt
from mlx_backend.kernels.scalars import scalar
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
        fractions = [int(turns % 1 * 2**64) % 2**64 for turns in spec.theta / (2 * math.pi)]
        exact = spec.angles == "exact"
        speeds = np.array(fractions, np.uint64) if exact else spec.theta.astype(np.float32)
        # Held outside the module's dict: they are constants, and no part of `model.state`.
        vars(self)["_speeds"] = mx.array(speeds)
        positions = mx.arange(len(spec.freq_complex), dtype=mx.int64) + mx.array(spec.start_offset)
        vars(self)["_table"] = self._turns(positions)
        mx.eval(self._table)
        return self

    def _turns(self, positions: mx.array) -> tuple[mx.array, mx.array]:
        """The cosine and sine of each pair's angle, times the attention factor."""
        if self.spec.angles == "exact":
            phase = positions.astype(mx.uint64)[..., None] * self._speeds
            # As a signed number, the angle lies within ±π, where float32 is finest.
            turn = (phase >> 32).astype(mx.uint32).astype(mx.int32).astype(mx.float32)
            angle = turn * scalar(2 * math.pi / 2**32)
        else:
            angle = positions.astype(mx.float32)[..., None] * self._speeds
        factor = scalar(self.spec.attention_factor)
        return factor * mx.cos(angle), factor * mx.sin(angle)

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        """x with its first row at the position `offset`, or at one offset per batch row."""
        spec = self.spec
        if not mx.issubdtype(x.dtype, mx.floating):
            raise TypeError(f"x has dtype {x.dtype}; expected floats")
        if isinstance(offset, int) and x.ndim > 1:
            row = offset - spec.start_offset
            if row >= 0 and row + x.shape[-2] <= len(spec.freq_complex):
                spec.check_call(x.shape, (), True)
                cos, sin = self._table
                rows = slice(row, row + x.shape[-2])
                return _rotate(x, cos[rows], sin[rows], spec.pairing)
        offset = mx.array(offset)
        spec.check_call(x.shape, offset.shape, mx.issubdtype(offset.dtype, mx.integer))
        start = offset.astype(mx.int64).reshape(offset.shape + (1,) * (x.ndim - 2) * offset.ndim)
        return _rotate(x, *self._turns(start + mx.arange(x.shape[-2])), spec.pairing)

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


@mx.compile
def _rotate(x: mx.array, cos: mx.array, sin: mx.array, pairing: str) -> mx.array:
    """One kernel over x, x with the channels of each pair exchanged, and two small tables."""
    pairs = cos.shape[-1]
    axis, split = (-1, (pairs, 2)) if pairing == "adjacent" else (-2, (2, pairs))
    turning = mx.unflatten(x[..., : 2 * pairs], -1, split)
    exchanged = turning[..., ::-1] if axis == -1 else turning[..., ::-1, :]
    y = turning * mx.expand_dims(cos, axis) + exchanged * mx.stack([-sin, sin], axis=axis)
    y = y.astype(x.dtype).flatten(-2)
    return y if y.shape == x.shape else mx.concatenate([y, x[..., 2 * pairs :]], axis=-1)
