"""The encodings that `refopt.narrow` defines, in MLX.

An array here may have a leading batch axis in front of `shape`, the shape of one parameter.
"""

import math

import mlx.core as mx

from mlx_backend.scalars import scalar
from refopt.arrays import Shape
from refopt.narrow import BLOCK, FLOAT16_TINY, FLOAT16_UNIT, LEVEL_SHIFT, TOP_LEVEL, stream_of


def _mix(h: mx.array) -> mx.array:
    # Unsigned constants this large cannot be Python ints, which MLX reads as signed.
    h = (h ^ (h >> 16)) * mx.array(0x85EBCA6B, mx.uint32)
    h = (h ^ (h >> 13)) * mx.array(0xC2B2AE35, mx.uint32)
    return h ^ (h >> 16)


def random_bits(shape: Shape, step: mx.array, name: str) -> mx.array:
    """32 bits per element: a hash of its row-major index, the step and the field's name."""
    stream = scalar(mx.array(stream_of(name), mx.uint32))
    key = scalar(_mix(step.astype(mx.uint32) ^ stream))
    return _mix(mx.arange(math.prod(shape), dtype=mx.uint32).reshape(shape) + key)


def round_stochastically(x: mx.array, dtype: mx.Dtype, random: mx.array) -> mx.array:
    """One of the two bfloat16 or float16 neighbours of x, so that the mean is x."""
    x = x.astype(mx.float32)
    if dtype == mx.bfloat16:
        bits = (x.view(mx.uint32) + (random >> 16)) >> 16
        # A carry out of a NaN whose fraction is all ones would turn it into zero.
        return mx.where(x == x, bits.astype(mx.uint16), 0x7FC0).view(mx.bfloat16)
    lift = mx.where(mx.abs(x) < FLOAT16_TINY, mx.where(x < 0, -FLOAT16_TINY, FLOAT16_TINY), 0)
    rounded = (((x + lift).view(mx.uint32) + (random >> 19)) >> 13 << 13).view(mx.float32)
    return mx.where(x == x, rounded - lift, x).astype(dtype)


def split(master: mx.array, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """A float32 as the nearest 16-bit float and an int16 from which `join` restores the rest."""
    if dtype == mx.bfloat16:
        residual = master.view(mx.uint32).astype(mx.int16)
        # The cast would take a tie to the even neighbour, so a tie is nudged away from zero.
        return mx.where(residual == -32768, master * 1.001, master).astype(dtype), residual
    x = master.astype(dtype)
    units = mx.round((master - x) / _float16_unit(x))
    return x, mx.clip(mx.where(units == units, units, 0), -32768, 32767).astype(mx.int16)


def join(x: mx.array, residual: mx.array) -> mx.array:
    """The float32 that `split` took apart, or one that rounds to x if x was edited since."""
    if x.dtype == mx.bfloat16:
        # Joining the bits would need a view, and so a kernel of its own. x over its significand
        # is its spacing, which is half as large just below a power of two.
        fraction, wide = x.view(mx.int16) & 127, x.astype(mx.float32)
        significand = (fraction | 128).astype(mx.float32)
        significand = mx.where((fraction == 0) & (residual < 0), 256.0, significand)
        return wide + wide / significand * (residual.astype(mx.float32) / 65536)
    master = x + residual * _float16_unit(x)
    return mx.where(master.astype(x.dtype) == x, master, x)


def _float16_unit(x: mx.array) -> mx.array:
    return mx.maximum(mx.abs(x).astype(mx.float32), FLOAT16_TINY) * scalar(FLOAT16_UNIT)


def encode_blocks(
    moment: mx.array, shape: Shape, signed: bool, random: mx.array
) -> tuple[mx.array, mx.array]:
    """The codes and tops of `refopt.narrow.Blocks`."""
    magnitude = moment.astype(mx.float32).view(mx.uint32) & 0x7FFFFFFF
    level = mx.minimum((magnitude + (random >> 12)) >> LEVEL_SHIFT, TOP_LEVEL).astype(mx.int16)
    blocks = _as_blocks(level, shape)
    top = blocks.max(axis=-1, keepdims=True)
    if signed:
        codes = mx.maximum(blocks - (top - 127), 0)
        codes = mx.where(_as_blocks(moment, shape) < 0, -codes, codes)
    else:
        codes = mx.maximum(blocks - (top - 255), 1)
    codes = mx.where(blocks == 0, 0, codes).astype(mx.int8 if signed else mx.uint8)
    return _from_blocks(codes, shape), top.squeeze(-1)


def decode_blocks(codes: mx.array, top: mx.array, shape: Shape) -> mx.array:
    """The float32 values."""
    highest = 127 if codes.dtype == mx.int8 else 255
    blocks = _as_blocks(codes, shape).astype(mx.int32)
    level = mx.where(blocks == 0, 0, mx.abs(blocks) + top[..., None] - highest)
    magnitude = _from_blocks(level << LEVEL_SHIFT, shape).view(mx.float32)
    return mx.where(codes < 0, -magnitude, magnitude) if highest == 127 else magnitude


def _as_blocks(a: mx.array, shape: Shape) -> mx.array:
    batch, size = a.shape[: a.ndim - len(shape)], math.prod(shape)
    a = a.reshape(*batch, size)
    if size % BLOCK:
        a = mx.pad(a, [(0, 0)] * len(batch) + [(0, -size % BLOCK)])
    return a.reshape(*batch, -1, BLOCK)


def _from_blocks(blocks: mx.array, shape: Shape) -> mx.array:
    return blocks.flatten(-2)[..., : math.prod(shape)].reshape(blocks.shape[:-2] + shape)
