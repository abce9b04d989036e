"""Which parameters share arrays.

Small tensors cost more per dispatch than per element, so they are packed: each field of their
state is one array, and one kernel steps them all.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.contract.fields import (
    Fields,
    SavedFields,
    field_layout,
    is_as_stored,
    loaded_fields,
    stored_fields,
)
from mlx_backend.contract.reach import reach_of
from mlx_backend.kernels.dtypes import from_file, to_numpy
from mlx_backend.kernels.launchers.launcher import SHORTEST_IN_DEVICE_MEMORY
from mlx_backend.kernels.workarounds import cut
from refopt.arrays import Array, Shape
from refopt.records.mapped import done_with

WIDEST_POINT = 1 << 13  # a kernel gives a point 32 threads at most, and a graph gives it all
OWN_PACKS_FROM = 32  # tensors of one shape; a graph steps a stack faster than a mixed pack
OTHER_BUFFERS = 4  # a kernel's table of members, the hyperparameters, the rate and the counts


class Limits(NamedTuple):
    """The most elements of a tensor that is packed, and of a pack."""

    member: int
    pack: int


IN_ONE_DISPATCH = Limits(1 << 20, 1 << 22)  # larger ones gain nothing by sharing a dispatch
BY_COPYING = Limits(1 << 15, 1 << 18)  # copying a larger tensor costs more than it saves
IN_A_STACK = Limits(1 << 21, 1 << 21)  # a whole-tensor rule has many dispatches to share


class ParameterInfo(NamedTuple):
    """A parameter, as far as the layout cares.

    A `sparse` one has had a RowGradient. Of a `partial` one, other ranks hold the rest.
    """

    path: str
    shape: Shape
    dtype: str
    group: int | None
    sparse: bool = False
    partial: bool = False


@dataclass(frozen=True, eq=False)
class Pack:
    """Parameters of one dtype whose state is held together.

    With one member, a field is that member's own array. Members of one shape are stacked along a
    new first axis. Members of several shapes are flattened and laid end to end.
    """

    members: tuple[ParameterInfo, ...]

    @functools.cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """The members' shapes."""
        return tuple(member.shape for member in self.members)

    @functools.cached_property
    def size(self) -> int:
        """The number of elements."""
        return sum(map(math.prod, self.shapes))

    def join(self, rule: refopt.Rule[Any], given: list[Any]) -> Fields:
        """The pack's state, from each member's. What a member lacks starts afresh.

        SavedFields are accepted too and copied only here, so a load holds just one pack twice.
        """
        if any(isinstance(array, np.ndarray) for fields in given for array in fields.values()):
            mx.eval(copies := self._copied(rule, given))
            return copies
        dtype = self.members[0].dtype
        fresh = functools.cache(lambda shape: stored_fields(rule, shape, dtype, {}))
        each = [
            stored_fields(rule, shape, dtype, fields) if fields else fresh(shape)
            for shape, fields in zip(self.shapes, given, strict=True)
        ]
        return join_fields(self.shapes, each)

    def _copied(self, rule: refopt.Rule[Any], given: list[SavedFields]) -> Fields:
        _, shape, dtype, *_ = self.members[0]
        wide, ragged = dtype == "float64", is_ragged(self.shapes)
        if not is_as_stored(rule, shape, dtype, given):
            pairs = zip(self.shapes, given, strict=True)
            return self.join(rule, [loaded_fields(rule, s, dtype, fields) for s, fields in pairs])
        return {
            name: from_file(_joined_in_numpy([fields[name] for fields in given], ragged), wide)
            for name in field_layout(rule, shape, dtype)
        }

    def saved_fields(self, rule: refopt.Rule[Any], fields: Fields) -> list[SavedFields]:
        """Each member's state as NumPy's views, which take far less time to make than MLX's."""
        each: list[SavedFields] = [{} for _ in self.members]
        layouts = {s: field_layout(rule, s, self.members[0].dtype) for s in set(self.shapes)}
        for name, array in fields.items():
            shapes = [layouts[shape][name][0] for shape in self.shapes]
            for own, view in zip(each, _split_in_numpy(to_numpy(array), shapes), strict=True):
                own[name] = view
        return each

    def split_fields(self, rule: refopt.Rule[Any], fields: Fields) -> list[Fields]:
        """Each member's state, as views."""
        return split_fields(rule, self.shapes, self.members[0].dtype, fields)


class StepGroup(NamedTuple):
    """Packs that have one rule and one group, and that got their state at the same time."""

    rule: refopt.Rule[Any]
    group: int | None
    packs: tuple[Pack, ...]


def is_ragged(shapes: Sequence[Shape]) -> bool:
    """Whether the shapes differ."""
    return len(set(shapes)) > 1


def joined(arrays: Sequence[mx.array], ragged: bool) -> mx.array:
    """The members' arrays as one."""
    if len(arrays) == 1:
        return arrays[0]
    return (
        mx.concatenate([array.flatten() for array in arrays]) if ragged else mx.stack(list(arrays))
    )


def split(array: mx.array, shapes: Sequence[Shape]) -> list[mx.array]:
    """The inverse of `joined`, as views."""
    if len(shapes) == 1:
        return [array]
    if array.ndim > 1:
        return cut(array.flatten(0, 1), [array.shape[1]] * len(shapes))
    pieces = cut(array, [math.prod(shape) for shape in shapes])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _joined_in_numpy(arrays: list[Array], ragged: bool) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    flat = np.concatenate(arrays, axis=None)
    done_with(arrays[0], flat.nbytes, places=len(arrays))
    return flat if ragged else flat.reshape(len(arrays), *arrays[0].shape)


def _split_in_numpy(array: Array, shapes: list[Shape]) -> list[Array]:
    if len(shapes) == 1:
        return [array]
    if array.ndim > 1:
        return list(array)
    bounds = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    return [array[i:j].reshape(shape) for (i, j), shape in zip(bounds, shapes, strict=True)]


def join_fields(shapes: Sequence[Shape], each: Sequence[Fields]) -> Fields:
    """The state of a pack, from that of its members."""
    return {name: joined([own[name] for own in each], is_ragged(shapes)) for name in each[0]}


def split_fields(
    rule: refopt.Rule[Any], shapes: Sequence[Shape], dtype: str, fields: Fields
) -> list[Fields]:
    """The inverse of `join_fields`. Raises ValueError if the arrays are not of this rule."""
    layouts = [field_layout(rule, shape, dtype) for shape in shapes]
    needed = {}
    for name, (first, _) in layouts[0].items():
        flat = (sum(math.prod(layout[name][0]) for layout in layouts),)
        stack = first if len(shapes) == 1 else (len(shapes), *first)
        needed[name] = flat if is_ragged(shapes) else stack
    if needed != (found := {name: array.shape for name, array in fields.items()}):
        raise ValueError(f"it has {found}, but needs {needed}")
    pieces = {name: split(fields[name], [own[name][0] for own in layouts]) for name in needed}
    return [{name: views[i] for name, views in pieces.items()} for i in range(len(shapes))]


def steps_by_rows(rule: refopt.Rule[Any], shape: Shape) -> bool:
    """Whether a step ties together no more than a short last axis, so that one kernel can do it."""
    manifold = getattr(rule, "manifold", None)
    if manifold and (manifold.is_code or isinstance(manifold, refopt.Product)):
        return False
    is_short_point = rule.coupled_axes == 1 and shape[-1] <= WIDEST_POINT
    return is_short_point or reach_of(rule, shape).elementwise


def packs_of(
    members: Sequence[ParameterInfo],
    rule: refopt.Rule[Any],
    clipping: refopt.Clipping,
    buffers: int | None,
) -> tuple[Pack, ...]:
    """Packs for one step group. They depend on the set of members and not on its order.

    `buffers` is how many arrays a kernel can bind, if the device has such a limit.
    """

    @functools.cache
    def limits(shape: Shape) -> Limits:
        if not (rule.coupled_axes or reach_of(rule, shape).elementwise):
            return IN_A_STACK
        return IN_ONE_DISPATCH if buffers else BY_COPYING

    packs, by_shape = [], defaultdict(list)
    mixed: dict[Any, list[ParameterInfo]] = defaultdict(list)
    for member in sorted(members, key=lambda member: (member.shape[1:], member.shape, member.path)):
        if member.sparse or not 0 < math.prod(member.shape) <= limits(member.shape).member:
            packs.append(Pack((member,)))
        else:
            by_shape[member.dtype, member.shape].append(member)

    def chunks(alike: list[ParameterInfo]) -> Iterator[Pack]:
        most, (_, shape, dtype, *_) = len(alike), alike[0]
        if buffers and steps_by_rows(rule, shape):
            norms = clipping.measures + bool(clipping.max_tensor_norm)
            fields = 2 * len(field_layout(rule, shape, dtype))  # each is read and written
            # A member brings its parameter, its gradient and its new parameter.
            most = max(1, (buffers - OTHER_BUFFERS - norms - fields) // 3)
        return _chunks(alike, most, limits(shape).pack)

    for (dtype, shape), alike in by_shape.items():
        if len(alike) >= OWN_PACKS_FROM or not steps_by_rows(rule, shape):
            packs += chunks(alike)
        else:
            short = bool(buffers) and math.prod(shape) < SHORTEST_IN_DEVICE_MEMORY
            mixed[dtype, short, shape[-1] if rule.coupled_axes else None] += alike
    return (*packs, *(pack for alike in mixed.values() for pack in chunks(alike)))


def _chunks(members: list[ParameterInfo], most: int, budget: int) -> Iterator[Pack]:
    start = elements = 0
    for end, member in enumerate(members):
        elements += math.prod(member.shape)
        if end - start == most or elements > budget:
            yield Pack(tuple(members[start:end]))
            start, elements = end, math.prod(member.shape)
    yield Pack(tuple(members[start:]))
