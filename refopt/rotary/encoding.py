"""The rotation itself, and the table of cosines and sines that it keeps."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from refopt.arrays import Array, Shape, as_floats
from refopt.records.items import Recordable
from refopt.rotary.axes import Axis
from refopt.rotary.config import arguments_from
from refopt.rotary_scaling import LengthScaling
from refopt.validation import Count, Positive, PositiveCount, conform

Pairing = Literal["adjacent", "halves"]
Angles = Literal["exact", "float32"]
Side = Literal["first", "last"]

LARGEST_TABLE = 2**29  # positions times channels, which is 8 GiB


@dataclass(init=False, eq=False, repr=False)
class RotaryEncoding(Recordable):
    """Rotates `dims` channels of the last axis. The axis before it is the position.

    Args:
        dims: How many channels turn. Any others pass through.
        pairing: "adjacent" pairs channels 2i and 2i + 1, as Burn does. "halves" pairs i and
            i + dims / 2, as transformers and `nn.RoPE` do.
        base: theta[i] = base^(−2i / dims).
        max_sequence_length: How many positions the table holds. Others are computed when needed.
        scaling: Maps theta on construction. `LongRope` and `DynamicNtk` change it again for a
            long sequence. See `refopt.rotary_scaling`.
        attention_factor: Multiplies the rotated channels.
        angles: "float32" rounds p · theta as most models did in training.
        side: Whether the "first" or the "last" `dims` channels of a wider x turn.
        axes: For positions with several coordinates, the coordinate that turns each pair.
            `refopt.rotary.sectioned` and `interleaved` give the usual choices.

    Attributes:
        theta: The dims / 2 frequencies, in float64.
        start_offset: The position of the table's first row.
        freq_complex: The table, [max_sequence_length, dims, 2]: each channel's cosine and sine.
        length_scaling: The `scaling`, if it depends on the length of the sequence.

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
    side: Side = "first"
    axes: tuple[Axis, ...] | None = None
    length_scaling: LengthScaling | None = None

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
        side: Side = "first",
        axes: Sequence[int] | None = None,
    ) -> None:
        if (dims := conform("dims", dims, PositiveCount)) % 2:
            raise ValueError(f"dims must be even, got {dims}")
        length = conform("max_sequence_length", max_sequence_length, PositiveCount)
        if length * dims > LARGEST_TABLE:
            raise ValueError(
                f"a table of {length} positions and {dims} dims is too large: lower "
                "max_sequence_length, for positions outside the table are computed when needed"
            )
        theta = conform("base", base, Positive) ** (-np.arange(0, dims, 2) / dims)
        self.theta = np.asanyarray(scaling(theta), np.float64) if scaling else theta
        self.pairing, self.attention_factor, self.angles = pairing, attention_factor, angles
        self.side, self.axes = side, None if axes is None else tuple(axes)
        self.length_scaling = scaling if isinstance(scaling, LengthScaling) else None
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
        if self.axes is not None and len(self.axes) != theta.size:
            raise ValueError(f"axes has {len(self.axes)} entries for {theta.size} pairs")
        if self.length_scaling:
            self.length_scaling.check_pairs(theta.size)

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], *, layer_type: str | None = None, **options: Any
    ) -> Self:
        """The encoding of a model, from the dict in its Hugging Face `config.json`.

        Args:
            layer_type: Such as "sliding_attention". Required if the layers differ in encoding.
            options: Arguments of the constructor, which replace what the config says. A family
                of models that is not known needs `pairing`.
        """
        return cls(**arguments_from(config, layer_type, options))

    @classmethod
    def from_fields(cls, **fields: Any) -> Self:
        """Take the table and the frequencies as they were saved."""
        fields = {"side": cls.side, "axes": cls.axes, "length_scaling": cls.length_scaling} | fields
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

    @property
    def coordinates(self) -> int:
        """How many numbers make up a position."""
        return max(self.axes) + 1 if self.axes else 1

    def __call__(
        self, x: Array, offset: int | Array = 0, *, positions: Array | None = None
    ) -> Array:
        """x with its first row at the position `offset`, or at one offset per batch row.

        first  ← first · cos − second · sin
        second ← second · cos + first · sin

        `positions` replaces 0, 1, 2, … as what is added to the offset. Its shape is [rows] or
        [batch, rows]. With `axes`, it has one more axis in front, for the coordinates.
        """
        x, offset = as_floats("x", x), np.asarray(offset)
        self.check_call(x.shape, offset.shape, offset.dtype.kind in "iu")
        start = offset.astype(np.int64).reshape(offset.shape + (1,) * (x.ndim - 2) * offset.ndim)
        if positions is None:
            at = start + np.arange(x.shape[-2])
            turns = self.turns_at(at)
        else:
            given = np.asarray(positions)
            shape = self.shape_of_positions(x.shape, given.shape, given.dtype.kind in "iu")
            at = start + given.astype(np.int64).reshape(shape)
            turns = self.along_axes(self.turns_at(at))
        turns = self.attention_factor_at(_length(at)) * turns
        y, (firsts, seconds) = x.astype(np.float64), self.channels()
        turning = y[..., -self.dims :] if self.side == "last" else y[..., : self.dims]
        first, second = turning[..., firsts], turning[..., seconds]
        cos, sin = turns[..., firsts, 0], turns[..., firsts, 1]
        turned = first * cos - second * sin, second * cos + first * sin
        turning[..., firsts], turning[..., seconds] = turned
        return y.astype(x.dtype)

    def channels(self) -> tuple[slice, slice]:
        """Where the first and the second channel of each pair are, among those that turn."""
        if self.pairing == "adjacent":
            return slice(0, self.dims, 2), slice(1, self.dims, 2)
        return slice(0, self.dims // 2), slice(self.dims // 2, self.dims)

    def theta_at(self, length: int) -> Array:
        """The frequencies for a sequence whose last position is `length` − 1."""
        if self.length_scaling and self.length_scaling.applies_at(length):
            return self.length_scaling.theta_at(length, self.theta)
        return self.theta

    def attention_factor_at(self, length: int) -> float:
        """The attention factor for a sequence whose last position is `length` − 1."""
        if self.length_scaling and self.length_scaling.applies_at(length):
            return self.length_scaling.long_attention_factor or self.attention_factor
        return self.attention_factor

    def turns_at(self, positions: Array) -> Array:
        """Rows of the table if it holds all these positions, and the same numbers anew if not."""
        rows, theta = positions - self.start_offset, self.theta_at(_length(positions))
        if theta is self.theta and np.all((rows >= 0) & (rows < len(self.freq_complex))):
            return self.freq_complex[rows]
        return self.compute_turns(positions, theta)

    def along_axes(self, turns: Array) -> Array:
        """From the turns at every coordinate, those that each pair takes from its own."""
        chosen, (firsts, seconds) = turns[0].copy(), self.channels()
        for pair, axis in enumerate(self.axes or ()):
            for channel in range(self.dims)[firsts][pair], range(self.dims)[seconds][pair]:
                chosen[..., channel, :] = turns[axis][..., channel, :]
        return chosen

    def compute_turns(self, positions: Array, theta: Array) -> Array:
        """The cosine and sine of each channel's angle at these positions."""
        dtype = np.float32 if self.angles == "float32" else np.float64
        angle = (positions[..., None].astype(dtype) * theta.astype(dtype)).astype(np.float64)
        turns = np.stack([np.cos(angle), np.sin(angle)], axis=-1)
        if self.pairing == "adjacent":
            return np.repeat(turns, 2, axis=-2)
        return np.concatenate([turns, turns], axis=-2)

    def shift(self, start: int) -> Self:
        """Move the table, in place, to begin at this position. No result changes."""
        self.start_offset = conform("start", start, Count)
        positions = start + np.arange(len(self.freq_complex))
        self.freq_complex = self.compute_turns(positions, self.theta)
        return self

    def reset(self) -> Self:
        """Move the table back to position 0."""
        return self.shift(0)

    def copy(self) -> Self:
        """An equal encoding that shares no array with this one."""
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.summary()})"

    def summary(self) -> str:
        """The width, the ends of theta and of the table, and every setting that is no default."""
        usual = {"attention_factor": 1, "angles": "exact", "side": "first", "length_scaling": None}
        end = self.start_offset + len(self.freq_complex)
        parts = [
            f"{self.dims}, pairing={self.pairing!r}",
            f"theta=[{self.theta[0]:.3g} ... {self.theta[-1]:.3g}]",
            f"table=range({self.start_offset}, {end})",
            *(f"{k}={getattr(self, k)!r}" for k, v in usual.items() if getattr(self, k) != v),
            *([f"pairs_per_axis={np.bincount(self.axes).tolist()}"] if self.axes else []),
        ]
        return ", ".join(parts)

    def check_call(self, x: Shape, offset: Shape, integers: bool) -> None:
        """Raise unless an input and an offset of these shapes can be encoded."""
        if len(x) < 2 or x[-1] < self.dims:
            raise ValueError(f"x must be [..., positions, {self.dims} or more], got shape {x}")
        if not integers:
            raise TypeError("offset must be an integer, or an array of integers")
        if offset and (len(x) < 3 or offset != x[:1]):
            raise ValueError(f"offsets of shape {offset} are not one per batch row of x, {x}")

    def shape_of_positions(self, x: Shape, positions: Shape, integers: bool) -> Shape:
        """The shape, with the coordinates first, in which such positions broadcast against x."""
        if not integers:
            raise TypeError("positions must be an array of integers")
        front = (self.coordinates,) if self.axes else ()
        batches = [(), (1,), x[:1]] if len(x) > 2 else [()]
        fitting = list(dict.fromkeys((*front, *batch, x[-2]) for batch in batches))
        if positions not in fitting:
            raise ValueError(
                f"for x of shape {x}, positions must have the shape "
                f"{' or '.join(map(str, fitting))}, got {positions}"
            )
        batch = positions[len(front) : -1]
        return (self.coordinates, *batch, *(1,) * (len(x) - 2 - len(batch)), x[-2])


def _length(positions: Array) -> int:
    """The length of the sequence that reaches the farthest of these positions."""
    return int(positions.max(initial=0)) + 1
