"""Numbers in fewer than 32 bits: the exact encodings.

The bits of a positive float32, read as an integer, grow with its value. Dropping the low bits
therefore rounds down, and adding a random number below the dropped part first rounds up with
just the probability that makes the result unbiased.
"""

import zlib
from dataclasses import dataclass

import numpy as np

from refopt.arrays import Array, Shape
from refopt.records.items import Recordable

BLOCK = 64
LEVEL_SHIFT = 20  # a level is a float32's exponent and top three fraction bits
TOP_LEVEL = 0x7F7FFFFF >> LEVEL_SHIFT
FLOAT16_TINY = 2.0**-14  # the smallest normal float16
FLOAT16_UNIT = 2.0**-26  # a float16's residual counts in this share of its magnitude


def bits_of(x: Array) -> Array:
    """The bits of x as a float32, in an integer wide enough that nothing below overflows."""
    return np.asarray(x, np.float32).view(np.uint32).astype(np.int64)


def from_bits(bits: Array) -> Array:
    """The inverse of `bits_of`."""
    return np.asarray(bits).astype(np.uint32).view(np.float32)


def stream_of(name: str) -> int:
    """The number that keeps the random bits of one field apart from another's."""
    return zlib.crc32(name.encode())


def random_bits(shape: Shape, step: int, name: str) -> Array:
    """32 bits per element: a hash of its row-major index, the step and the field's name."""

    def mix(h: Array) -> Array:  # the finalizer of MurmurHash3
        h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
        h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
        return h ^ (h >> 16)

    key = mix(np.array([(step ^ stream_of(name)) % 2**32], np.uint32))
    index = np.arange(np.prod(shape, dtype=int), dtype=np.uint32)
    return mix(index + key).reshape(shape).astype(np.int64)


def round_stochastically(x: Array, dtype: np.dtype, random: Array) -> Array:
    """One of the two bfloat16 or float16 neighbours of x, so that the mean is x."""
    x = np.asarray(x, np.float32)
    dropped = 16 if dtype.name == "bfloat16" else 13
    # Subnormal float16s are evenly spaced, just as the normal ones in the binade above are.
    lift = np.where((dtype == np.float16) & (abs(x) < FLOAT16_TINY), FLOAT16_TINY, 0)
    lift = np.copysign(lift, x).astype(np.float32)
    rounded = from_bits((bits_of(x + lift) + (random >> (32 - dropped))) >> dropped << dropped)
    return np.where(np.isfinite(x), rounded - lift, x).astype(dtype)


def split(master: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """A float32 as the nearest 16-bit float and an int16 from which `join` restores the rest."""
    master = np.asarray(master, np.float32)
    if dtype.name == "bfloat16":
        # Ties go away from zero: then the residual fits an int16 and no bit is lost.
        bits = bits_of(np.where(np.isnan(master), np.nan, master))
        nearest = (bits + 0x8000) >> 16 << 16
        return from_bits(nearest).astype(dtype), np.asarray(bits - nearest).astype(np.int16)
    x = master.astype(dtype)
    with np.errstate(invalid="ignore"):
        units = np.where(np.isfinite(x), master - x, 0) / _float16_unit(np.nan_to_num(x))
    return x, np.asarray(np.clip(np.round(units), -32768, 32767)).astype(np.int16)


def join(x: Array, residual: Array) -> Array:
    """The float32 that `split` took apart.

    The user may have edited x since. A residual then moves it by less than its own rounding.
    """
    if x.dtype.name == "bfloat16":
        master = from_bits(bits_of(x) + residual)
        # The bits just below a zero's and just above an infinity's are those of NaNs.
        return np.where(np.isnan(master), x, master).astype(np.float32)
    master = (x + residual * _float16_unit(np.nan_to_num(x))).astype(np.float32)
    return np.where(master.astype(x.dtype) == x, master, x)


def _float16_unit(x: Array) -> Array:
    return np.maximum(abs(x.astype(np.float32)), FLOAT16_TINY) * np.float32(FLOAT16_UNIT)


@dataclass(frozen=True, eq=False)
class Blocks(Recordable):
    """A moment in one byte per element, on a logarithmic scale of eight levels per octave.

    Each run of 64 elements, in row-major order, has a `top`: the level of its largest magnitude.
    A code counts down from there, and 0 means zero. First moments have int8 codes and reach
    16 octaves below the top; less is zero. Second moments have uint8 codes and reach 32 octaves;
    less is rounded up, so that the step it divides gets shorter and never longer.
    """

    codes: Array
    top: Array

    stands_for_array = True

    def __post_init__(self) -> None:
        super().__post_init__()
        fits = self.top.shape == (-(-self.codes.size // BLOCK),) and self.top.dtype == np.int16
        if not fits or self.codes.dtype not in (np.int8, np.uint8):
            raise ValueError(f"Blocks needs 8-bit codes and one int16 top for each {BLOCK}")

    @property
    def shape(self) -> Shape:
        """The shape of the moment."""
        return self.codes.shape

    @staticmethod
    def encode(moment: Array, signed: bool, random: Array) -> "Blocks":
        """Round to levels stochastically, with the bits of `random_bits`."""
        magnitude = bits_of(abs(moment)).ravel()
        level = np.minimum((magnitude + (random.ravel() >> 12)) >> LEVEL_SHIFT, TOP_LEVEL)
        top = np.pad(level, (0, -level.size % BLOCK)).reshape(-1, BLOCK).max(axis=1)
        below_top = np.repeat(top, BLOCK)[: level.size] - level
        if signed:
            codes = np.maximum(127 - below_top, 0) * np.where(np.ravel(moment) < 0, -1, 1)
        else:
            codes = np.maximum(255 - below_top, 1)
        codes = np.where(level == 0, 0, codes).astype(np.int8 if signed else np.uint8)
        return Blocks(codes.reshape(np.shape(moment)), top.astype(np.int16))

    def decode(self) -> Array:
        """The float32 values."""
        codes = self.codes.ravel().astype(np.int64)
        below_top = np.iinfo(self.codes.dtype).max - abs(codes)
        level = np.repeat(self.top, BLOCK)[: codes.size] - below_top
        magnitude = from_bits(np.where(codes == 0, 0, level) << LEVEL_SHIFT)
        return np.where(codes < 0, -magnitude, magnitude).reshape(self.shape)
