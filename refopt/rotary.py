"""Rotary position encoding turns each pair of channels by an angle that grows with position.

Pair i at position p turns by p · theta[i]. The dot product of a query and a key then depends on
their positions only through the difference.

Su et al. (2021), "RoFormer: Enhanced Transformer with Rotary Position Embedding".
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from refopt import rotary_scaling
from refopt.arrays import Array, Shape, as_floats
from refopt.records.items import Recordable
from refopt.validation import Count, Positive, PositiveCount, conform

Pairing = Literal["adjacent", "halves"]
Angles = Literal["exact", "float32"]


@dataclass(init=False, eq=False)
class RotaryEncoding(Recordable):
    """Rotates the first `dims` channels of the last axis. The axis before it is the position.

    Args:
        dims: How many channels turn. Any further ones pass through.
        pairing: "adjacent" pairs channels 2i and 2i + 1, as Burn does. "halves" pairs i and
            i + dims / 2, as transformers and `nn.RoPE` do.
        base: theta[i] = base^(−2i / dims).
        max_sequence_length: How many positions the table holds. Others are computed when needed.
        scaling: Maps theta once, on construction. See `refopt.rotary_scaling`.
        attention_factor: Multiplies the rotated channels.
        angles: "float32" rounds p · theta as most models did in training.

    Attributes:
        theta: The dims / 2 frequencies, in float64.
        start_offset: The position of the table's first row.
        freq_complex: The table, [max_sequence_length, dims, 2]: each channel's cosine and sine.

    >>> rope = RotaryEncoding(2, pairing="adjacent")
    >>> rope(np.array([[1.0, 0.0]]), offset=1).round(4)  # cos 1, sin 1
    array([[0.5403, 0.8415]])
    """

    pairing: Pairing
    attention_factor: Positive
    angles: Angles
    theta: Array
    start_offset: Count
    freq_complex: Array

    def __init__(
        self,
        dims: int,
        *,
        pairing: Pairing,
        base: float = 10000.0,
        max_sequence_length: int = 2048,
        scaling: Callable[[Array], Array] | None = None,
        attention_factor: float = 1.0,
        angles: Angles = "exact",
    ) -> None:
        if conform("dims", dims, PositiveCount) % 2:
            raise ValueError(f"dims must be even, got {dims}")
        length = conform("max_sequence_length", max_sequence_length, PositiveCount)
        theta = conform("base", base, Positive) ** (-np.arange(0, dims, 2) / dims)
        self.theta = np.asanyarray(scaling(theta), np.float64) if scaling else theta
        self.pairing, self.attention_factor, self.angles = pairing, attention_factor, angles
        self.start_offset, self.freq_complex = 0, np.empty((length, dims, 2))
        self.__post_init__()
        self.reset()

    def __post_init__(self) -> None:
        super().__post_init__()
        table, theta = self.freq_complex, self.theta
        if table.shape[1:] != (2 * theta.size, 2) or theta.ndim != 1 or not table.size:
            raise ValueError(f"theta of shape {theta.shape} does not fit a table of {table.shape}")
        if theta.dtype != np.float64 or table.dtype != np.float64 or not np.isfinite(theta).all():
            raise ValueError("theta must be finite, and it and the table float64")

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **options: Any) -> Self:
        """From the dict in a Hugging Face `config.json`. The pairing is "halves" unless given."""
        return cls(**{"pairing": "halves", **rotary_scaling.arguments_from(config), **options})

    @classmethod
    def from_fields(cls, **fields: Any) -> Self:
        """Take the table and the frequencies as they were saved."""
        if fields.keys() != cls.__dataclass_fields__.keys():
            raise ValueError(f"its fields are {', '.join(cls.__dataclass_fields__)}")
        rope = cls.__new__(cls)
        vars(rope).update(fields)
        rope.__post_init__()
        return rope

    @property
    def dims(self) -> int:
        """How many channels turn."""
        return 2 * len(self.theta)

    def __call__(self, x: Array, offset: int | Array = 0) -> Array:
        """x with its first row at the position `offset`, or at one offset per batch row.

        first  ← first · cos − second · sin
        second ← second · cos + first · sin
        """
        x, offset = as_floats("x", x), np.asarray(offset)
        self.check_call(x.shape, offset.shape, offset.dtype.kind in "iu")
        start = offset.astype(np.int64).reshape(offset.shape + (1,) * (x.ndim - 2) * offset.ndim)
        turns = self.attention_factor * self.turns_at(start + np.arange(x.shape[-2]))
        y, (firsts, seconds) = x.astype(np.float64), self.channels()
        first, second = y[..., firsts], y[..., seconds]
        cos, sin = turns[..., firsts, 0], turns[..., firsts, 1]
        y[..., firsts], y[..., seconds] = first * cos - second * sin, second * cos + first * sin
        return y.astype(x.dtype)

    def channels(self) -> tuple[slice, slice]:
        """Where the first and the second channel of each pair are."""
        if self.pairing == "adjacent":
            return slice(0, self.dims, 2), slice(1, self.dims, 2)
        return slice(0, self.dims // 2), slice(self.dims // 2, self.dims)

    def turns_at(self, positions: Array) -> Array:
        """Rows of the table if it holds all these positions, and the same numbers anew if not."""
        rows = positions - self.start_offset
        if np.all((rows >= 0) & (rows < len(self.freq_complex))):
            return self.freq_complex[rows]
        return self.compute_turns(positions)

    def compute_turns(self, positions: Array) -> Array:
        """The cosine and sine of each channel's angle at these positions."""
        dtype = np.float32 if self.angles == "float32" else np.float64
        angle = (positions[..., None].astype(dtype) * self.theta.astype(dtype)).astype(np.float64)
        turns = np.stack([np.cos(angle), np.sin(angle)], axis=-1)
        if self.pairing == "adjacent":
            return np.repeat(turns, 2, axis=-2)
        return np.concatenate([turns, turns], axis=-2)

    def shift(self, start: int) -> Self:
        """Move the table, in place, to begin at this position. No result changes."""
        self.start_offset = conform("start", start, Count)
        self.freq_complex = self.compute_turns(start + np.arange(len(self.freq_complex)))
        return self

    def reset(self) -> Self:
        """Move the table back to position 0."""
        return self.shift(0)

    def check_call(self, x: Shape, offset: Shape, integers: bool) -> None:
        """Raise unless an input and an offset of these shapes can be encoded."""
        if len(x) < 2 or x[-1] < self.dims:
            raise ValueError(f"x must be [..., positions, {self.dims} or more], got shape {x}")
        if not integers:
            raise TypeError("offset must be an integer, or an array of integers")
        if offset and (len(x) < 3 or offset != x[:1]):
            raise ValueError(f"offsets of shape {offset} are not one per batch row of x, {x}")
