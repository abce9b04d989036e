"""The encodings that `refopt.narrow` defines, in MLX.

An array here may have a leading batch axis in front of `shape`, the shape of one parameter.
"""

import math

import mlx.core as mx

from mlx_backend.kernels.scalars import literal, scalar
from mlx_backend.kernels.workarounds import apart
from refopt.arrays import Shape
from refopt.narrow import BLOCK, FLOAT16_TINY, FLOAT16_UNIT, LEVEL_SHIFT, TOP_LEVEL, stream_of

ONE_STEP = 1.25 * 2**-24  # this share of any float32 is 0.6 to 1.3 of its last place


def _shifted(a: mx.array, bits: int) -> mx.array:
    return a >> literal(bits, a.dtype)


def _mix(h: mx.array) -> mx.array:
    h = (h ^ _shifted(h, 16)) * literal(0x85EBCA6B, h.dtype)
    h = (h ^ _shifted(h, 13)) * literal(0xC2B2AE35, h.dtype)
    return h ^ _shifted(h, 16)


def indices(shape: Shape) -> mx.array:
    """Each element's row-major index."""
    return mx.arange(math.prod(shape), dtype=mx.uint32).reshape(shape)


def random_bits(index: mx.array, step: mx.array, name: str) -> mx.array:
    """32 bits per element: a hash of its index, the step and the field's name."""
    stream = scalar(mx.array(stream_of(name), mx.uint32))
    key = scalar(_mix(step.astype(mx.uint32) ^ stream))
    return apart(_mix(index + key))  # the hash is as deep as a kernel can be


def round_stochastically(x: mx.array, dtype: mx.Dtype, random: mx.array) -> mx.array:
    """One of the two bfloat16 or float16 neighbours of x, so that the mean is x."""
    x = x.astype(mx.float32)
    if dtype == mx.bfloat16:
        bits = _shifted(x.view(mx.uint32) + _shifted(random, 16), 16).astype(mx.uint16)
        # A carry out of a NaN whose fraction is all ones would turn it into zero.
        return mx.where(x == x, bits, literal(0x7FC0, bits.dtype)).view(mx.bfloat16)
    tiny = scalar(FLOAT16_TINY)
    lift = (mx.abs(x) < tiny) * tiny * mx.sign(x)
    bits = (x + lift).view(mx.uint32) + _shifted(random, 19)
    rounded = (bits & literal(0xFFFFE000, bits.dtype)).view(mx.float32)
    return mx.where(x == x, rounded - lift, x).astype(dtype)


def split(master: mx.array, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """A float32 as the nearest 16-bit float and an int16 from which `join` restores the rest."""
    if dtype == mx.bfloat16:
        unit = _successor(master) - master
        residual = (master / unit).astype(mx.int32).astype(mx.int16)
        # This is master − residual · unit, or master if that is infinite. Each negation gives
        # the kernel a short way back to its operand: see `in_one_kernel`.
        rest = residual.astype(mx.float32)
        change = rest * -unit
        return (mx.where(change == change, change, rest) - -master).astype(dtype), residual
    x = master.astype(dtype)
    units = mx.round((master - x) / (_float16_size(x) * literal(FLOAT16_UNIT)))
    units = mx.minimum(units, literal(32767))
    return x, mx.where(units == units, units, literal(0)).astype(mx.int16)


def join(x: mx.array, residual: mx.array, stages: list[mx.array] | None = None) -> mx.array:
    """The float32 that `split` took apart, or one that rounds to x if x was edited since.

    `stages` gets what `in_one_kernel` needs to know of the way there.
    """
    wide, rest = x.astype(mx.float32), residual.astype(mx.float32)
    if x.dtype == mx.float16:
        master = wide + _float16_size(x) * (rest * literal(FLOAT16_UNIT))
        return mx.where(master.astype(x.dtype) == x, master, wide)
    # Just below a power of two, the last place is half as large as at it.
    rough = wide + wide * (rest * literal(ONE_STEP))
    if stages is not None:
        stages.append(rough)
    return wide - rest * (rough - _successor(rough))  # an addition would turn −0 into +0


def _successor(x: mx.array) -> mx.array:
    """The next float32 outward. Reading the bits of x would take a view, and so end the kernel.

    Where the product underflows, below 1e-37 or on a GPU 1e-30, the residual is lost.
    """
    return x + x * literal(ONE_STEP)


def _float16_size(x: mx.array) -> mx.array:
    return mx.maximum(mx.abs(x.astype(mx.float32)), literal(FLOAT16_TINY))


def encode_blocks(
    moment: mx.array, shape: Shape, signed: bool, random: mx.array
) -> tuple[mx.array, mx.array]:
    """The codes and tops of `refopt.narrow.Blocks`."""
    bits = moment.astype(mx.float32).view(mx.uint32)
    level = _shifted((bits & literal(0x7FFFFFFF, bits.dtype)) + _shifted(random, 12), LEVEL_SHIFT)
    levels = _as_blocks(mx.minimum(level, literal(TOP_LEVEL, level.dtype)).astype(mx.int16), shape)
    top, zero = levels.max(axis=-1, keepdims=True), literal(0, levels.dtype)
    highest, lowest = (127, 0) if signed else (255, 1)
    codes = mx.maximum(levels - top + literal(highest, top.dtype), literal(lowest, top.dtype))
    if signed:
        # By arithmetic, since a CPU would mispredict a branch on the sign.
        sign = _shifted(_as_blocks(bits.view(mx.int32), shape), 31).astype(mx.int16)
        codes = (codes ^ sign) - sign
    codes = mx.where(levels == zero, zero, codes).astype(mx.int8 if signed else mx.uint8)
    return _from_blocks(codes, shape), top.squeeze(-1)


def decode_blocks(codes: mx.array, top: mx.array, shape: Shape) -> mx.array:
    """The float32 values."""
    signed, blocks = codes.dtype == mx.int8, _as_blocks(codes, shape).astype(mx.int32)
    level = mx.abs(blocks) + top[..., None] - literal(127 if signed else 255, blocks.dtype)
    bits = mx.where(
        blocks == literal(0, blocks.dtype), blocks, level << literal(LEVEL_SHIFT, blocks.dtype)
    )
    if signed:
        bits = bits | (blocks & literal(-(2**31), blocks.dtype))
    return _from_blocks(bits, shape).view(mx.float32)


def _as_blocks(a: mx.array, shape: Shape) -> mx.array:
    batch, size = a.shape[: a.ndim - len(shape)], math.prod(shape)
    a = a.reshape(*batch, size)
    if size % BLOCK:
        a = mx.pad(a, [(0, 0)] * len(batch) + [(0, -size % BLOCK)])
    return a.reshape(*batch, -1, BLOCK)


def _from_blocks(blocks: mx.array, shape: Shape) -> mx.array:
    return blocks.flatten(-2)[..., : math.prod(shape)].reshape(blocks.shape[:-2] + shape)
