"""The encodings that `refopt.narrow` defines, in MLX.

An array here may have a leading batch axis in front of `shape`, the shape of one parameter.
"""

import math

import mlx.core as mx

from refopt.arrays import Shape
from refopt.narrow import BLOCK, FLOAT16_TINY, FLOAT16_UNIT, LEVEL_SHIFT, TOP_LEVEL, stream_of

QUIET_NAN = 0x7FC00000


def _unsigned(value: int) -> mx.array:
    return mx.array(value, mx.uint32)


def _mix(h: mx.array) -> mx.array:
    h = (h ^ (h >> 16)) * _unsigned(0x85EBCA6B)
    h = (h ^ (h >> 13)) * _unsigned(0xC2B2AE35)
    return h ^ (h >> 16)


def indices(shape: Shape) -> mx.array:
    """Each element's row-major index."""
    return mx.arange(math.prod(shape), dtype=mx.uint32).reshape(shape)


def random_bits(index: mx.array, step: mx.array, name: str) -> mx.array:
    """32 bits per element: a hash of its index, the step and the field's name."""
    return _mix(index + _mix(step.astype(mx.uint32) ^ _unsigned(stream_of(name))))


def _bits_to_round(x: mx.array) -> mx.array:
    """A carry out of a NaN whose fraction is all ones would turn it into zero."""
    return mx.where(x == x, x.view(mx.uint32), _unsigned(QUIET_NAN))


def round_stochastically(x: mx.array, dtype: mx.Dtype, random: mx.array) -> mx.array:
    """One of the two bfloat16 or float16 neighbours of x, so that the mean is x."""
    x = x.astype(mx.float32)
    if dtype == mx.bfloat16:
        return ((_bits_to_round(x) + (random >> 16)) >> 16).astype(mx.uint16).view(mx.bfloat16)
    lift = mx.where(mx.abs(x) < FLOAT16_TINY, FLOAT16_TINY * mx.sign(x), 0)
    rounded = (_bits_to_round(x + lift) + (random >> 19)) >> 13 << 13
    return (rounded.view(mx.float32) - lift).astype(dtype)


def split(master: mx.array, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """A float32 as the nearest 16-bit float and an int16 from which `join` restores the rest."""
    if dtype == mx.bfloat16:
        bits = _bits_to_round(mx.stop_gradient(master))
        nearest = ((bits + 0x8000) >> 16 << 16).view(mx.float32)
        return _with_gradient_of(master, nearest).astype(dtype), bits.astype(mx.int16)
    x = master.astype(dtype)
    wide = x.astype(mx.float32)
    units = mx.minimum(mx.round((master - wide) / _float16_unit(wide)), 32767)
    return x, mx.where(units == units, units, 0).astype(mx.int16)


def join(x: mx.array, residual: mx.array) -> mx.array:
    """The float32 that `split` took apart, or one that rounds to x if x was edited since."""
    wide = x.astype(mx.float32)
    if x.dtype == mx.float16:
        master = wide + residual.astype(mx.float32) * _float16_unit(wide)
        return mx.where(master.astype(x.dtype).astype(mx.float32) == wide, master, wide)
    high, low = mx.stop_gradient(wide), mx.stop_gradient(residual).astype(mx.int32)
    master = (high.view(mx.uint32) + low.view(mx.uint32)).view(mx.float32)
    # The bits just below a zero's and just above an infinity's are those of NaNs.
    return mx.where(master == master, _with_gradient_of(wide, master), wide)


def _with_gradient_of(source: mx.array, value: mx.array) -> mx.array:
    """`value`, which was made from the bits of `source`. Bits have no gradient of their own.

    A source that is not finite stays as it is, whatever residual it has met.
    """
    zero = mx.stop_gradient(source) - source
    return mx.where(zero == 0, value - zero, source)


def _float16_unit(wide: mx.array) -> mx.array:
    return mx.maximum(mx.abs(wide), FLOAT16_TINY) * FLOAT16_UNIT


def encode_blocks(
    moment: mx.array, shape: Shape, signed: bool, random: mx.array
) -> tuple[mx.array, mx.array]:
    """The codes and tops of `refopt.narrow.Blocks`."""
    moment = moment.astype(mx.float32)
    level = ((moment.view(mx.uint32) & 0x7FFFFFFF) + (random >> 12)) >> LEVEL_SHIFT
    levels = _as_blocks(mx.minimum(level.astype(mx.int32), TOP_LEVEL), shape)
    top = levels.max(axis=-1, keepdims=True)
    highest, lowest = (127, 0) if signed else (255, 1)
    codes = mx.where(levels == 0, 0, mx.maximum(levels + (highest - top), lowest))
    codes = _from_blocks(codes, shape)
    codes = (
        mx.where(moment < 0, -codes, codes).astype(mx.int8) if signed else codes.astype(mx.uint8)
    )
    return codes, top.squeeze(-1).astype(mx.int16)


def decode_blocks(codes: mx.array, top: mx.array, shape: Shape) -> mx.array:
    """The float32 values."""
    signed, blocks = codes.dtype == mx.int8, _as_blocks(codes, shape).astype(mx.int32)
    below_one = top[..., None].astype(mx.int32) - (127 if signed else 255)
    level = (mx.abs(blocks) if signed else blocks) + below_one
    bits = mx.where(blocks == 0, 0, level) << LEVEL_SHIFT
    if signed:
        bits = bits | (blocks & -(2**31))
    return _from_blocks(bits, shape).view(mx.float32)


def _as_blocks(a: mx.array, shape: Shape) -> mx.array:
    batch, size = a.shape[: a.ndim - len(shape)], math.prod(shape)
    a = a.reshape(*batch, size)
    if size % BLOCK:
        a = mx.pad(a, [(0, 0)] * len(batch) + [(0, -size % BLOCK)])
    return a.reshape(*batch, -1, BLOCK)


def _from_blocks(blocks: mx.array, shape: Shape) -> mx.array:
    return blocks.flatten(-2)[..., : math.prod(shape)].reshape(blocks.shape[:-2] + shape)
