"""A pack's stored arrays as a rule sees them: in float32, whatever they are kept in."""

import functools
from typing import Any

import mlx.core as mx

import refopt
from mlx_backend.kernels import narrow
from mlx_backend.kernels.workarounds import apart, in_one_kernel
from refopt.arrays import Shape

Fields = dict[str, mx.array]

RESIDUAL = "residual"
TOP = "_top"  # ends the name of the block tops that go with a moment's int8 codes


def dtype_name(dtype: mx.Dtype) -> str:
    """Such as "float32"."""
    return str(dtype).removeprefix("mlx.core.")


def widened(a: mx.array) -> mx.array:
    """In float32, unless it has more."""
    return a if a.dtype == mx.float64 else a.astype(mx.float32)


def decoded(fields: Fields, name: str, shape: Shape) -> mx.array:
    """A stored moment of a parameter of this shape, as floats."""
    if name + TOP in fields:
        return narrow.decode_blocks(fields[name], fields[name + TOP], shape)
    return widened(fields[name])


def encoded(
    name: str, value: mx.array, shape: Shape, kept: str, signed: bool, random: mx.array
) -> Fields:
    """A moment in "bfloat16" or "int8"."""
    if kept == "bfloat16":
        return {name: narrow.round_stochastically(value, mx.bfloat16, random)}
    codes, top = narrow.encode_blocks(value, shape, signed, random)
    return {name: codes, name + TOP: top}


class Moments:
    """Reads the arrays of one pack, and collects their successors in `new`.

    Attributes:
        shape: That of one parameter. The arrays may have a batch axis in front of it.
        cut: Whether a 16-bit parameter is joined, stepped and split in three kernels, not one.
    """

    def __init__(
        self,
        rule: refopt.Rule[Any],
        shape: Shape,
        fields: Fields,
        step: mx.array,
        accepted: mx.array | None = None,
        ranks: mx.array | None = None,
        cut: bool = False,
    ) -> None:
        self.rule, self.shape, self.old = rule, shape, fields
        self.step, self.accepted, self.ranks, self.cut = step, accepted, ranks, cut
        self.new: Fields = {}
        self._joining: list[mx.array] = []
        self._stages: list[mx.array] = []

    def __getitem__(self, name: str) -> mx.array:
        return decoded(self.old, name, self.shape)

    def put(self, name: str, value: mx.array) -> mx.array:
        """Store a moment. Go on with the result, which in a skipped step is the old one."""
        if not self.rule.narrow_state:
            return self.stage(self._keep(name, value.astype(self.old[name].dtype)))
        kept, signed = _stored_as(self.old, name), self.old[name].dtype == mx.int8
        for key, array in encoded(
            name, value, self.shape, kept, signed, self._random(name)
        ).items():
            self._keep(key, array)
        return value

    def stage(self, value: mx.array) -> mx.array:
        """Mark a value of an elementwise rule, so that the chain that leads to it stays fused."""
        if self.rule.elementwise:
            self._stages.append(value)
        return value

    def master(self, x: mx.array) -> mx.array:
        """The parameter with all the bits that are known of it."""
        if RESIDUAL not in self.old:
            return widened(x)
        master = narrow.join(x, self.old[RESIDUAL], self._joining)
        self._joining.append(master)
        return apart(master) if self.cut else master

    def rounded(self, new: mx.array, old: mx.array, g: mx.array, dtype: mx.Dtype) -> mx.array:
        """The parameter to hand back, from its new and its old `master` and their gradient."""
        master = self._unless_skipped(new, old)
        stages = ([] if self.cut else self._joining) + ([g, *self._stages] if self._stages else [])
        if RESIDUAL in self.old and dtype == mx.bfloat16 and not self.cut:
            x, self.new[RESIDUAL] = narrow.split(master.astype(mx.float32), dtype)
            return in_one_kernel(x, stages)
        master = in_one_kernel(master, stages)
        if dtype.size > 2:
            return master.astype(dtype)
        if RESIDUAL not in self.old:
            return narrow.round_stochastically(master, dtype, self._random("parameter"))
        x, self.new[RESIDUAL] = narrow.split(apart(master.astype(mx.float32)), dtype)
        return x

    @functools.cached_property
    def _indices(self) -> mx.array:
        return narrow.indices(self.shape)

    def _random(self, name: str) -> mx.array:
        bits = narrow.random_bits(self._indices, self.step, name)
        # The repeats of a row in a sparse step must round alike.
        return bits if self.ranks is None else bits[self.ranks]

    def _keep(self, name: str, value: mx.array) -> mx.array:
        self.new[name] = self._unless_skipped(value, self.old[name])
        return self.new[name]

    def _unless_skipped(self, new: mx.array, old: mx.array) -> mx.array:
        return new if self.accepted is None else mx.where(self.accepted, new, old)


def conformed(rule: refopt.Rule[Any], shape: Shape, dtype: str, fields: Fields) -> Fields:
    """One parameter's arrays, stored as this rule stores them. Missing ones start afresh."""
    if 0 in shape:
        return {}
    blank = rule.blank_state(shape)
    result: Fields = {}
    kept = rule.state_dtype or ("float64" if dtype == "float64" else "float32")
    for name, moment in blank.moments().items():
        if name in fields and _stored_as(fields, name) == kept:
            result |= {key: fields[key] for key in (name, name + TOP) if key in fields}
            continue
        if name in fields:
            value = decoded(fields, name, shape)
        else:
            start = mx.array(float(moment.flat[0]), mx.float64 if kept == "float64" else mx.float32)
            value = mx.full(moment.shape, start)
        if rule.narrow_state:
            signed = blank.moment_orders()[name] == 1
            result |= encoded(
                name,
                value,
                shape,
                kept,
                signed,
                narrow.random_bits(narrow.indices(shape), mx.array(0), name),
            )
        else:
            result[name] = value.astype(getattr(mx, kept))
    if dtype in ("bfloat16", "float16") and rule.rounding == "residual":
        result[RESIDUAL] = fields[RESIDUAL] if RESIDUAL in fields else mx.zeros(shape, mx.int16)
    return result


def _stored_as(fields: Fields, name: str) -> str:
    return "int8" if name + TOP in fields else dtype_name(fields[name].dtype)
