"""Which parameters share arrays and counters.

A step's cost on small tensors is per graph node and not per element, so they are packed: joined
into one array, whose state stays joined between steps. A cohort is a set of packs that have
always stepped together under one rule, and so have one step count.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

import refopt
from refopt.arrays import Shape

SMALL = 1 << 15  # elements; copying a larger tensor into a pack costs more than it saves
PACK_ELEMENTS = 1 << 18  # a pack this large still fits a cache
STACK_ELEMENTS = 1 << 21  # a whole-tensor rule has many nodes per tensor, so more is worth it
FEWEST = 8  # members; joining and splitting fewer takes longer than a kernel for each


class Member(NamedTuple):
    """A parameter, as far as the layout cares.

    A `sparse` one has had a RowGradient. Of a `partial` one, other ranks hold the rest.
    """

    path: str
    shape: Shape
    dtype: str
    group: int | None
    sparse: bool = False
    partial: bool = False


class Pack(NamedTuple):
    """Parameters of one dtype that step as one array.

    One member is that array itself. Members of one shape are stacked along a new first axis,
    which every rule treats as a batch axis. Members of several shapes are laid end to end.
    """

    members: tuple[Member, ...]

    @property
    def ragged(self) -> bool:
        """Whether the members differ in shape."""
        return any(member.shape != self.members[0].shape for member in self.members)

    @property
    def size(self) -> int:
        """The number of elements."""
        return sum(math.prod(member.shape) for member in self.members)

    def join(self, arrays: Sequence[mx.array]) -> mx.array:
        """The members' arrays as one."""
        if len(arrays) == 1:
            return arrays[0]
        if self.ragged:
            return mx.concatenate([array.flatten() for array in arrays])
        if not arrays[0].ndim:
            return mx.stack(list(arrays))
        return mx.concatenate(list(arrays)).reshape(len(arrays), *arrays[0].shape)

    def split(self, array: mx.array) -> list[mx.array]:
        """The inverse of `join`, as views."""
        if len(self.members) == 1:
            return [array]
        shapes = [member.shape for member in self.members]
        if self.ragged:
            pieces = _cut(array, [math.prod(shape) for shape in shapes])
            return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        if array.ndim == 1:
            return [piece.reshape(()) for piece in _cut(array, [1] * len(shapes))]
        return _cut(array.flatten(0, 1), [array.shape[1]] * len(shapes))


def _cut(array: mx.array, lengths: list[int]) -> list[mx.array]:
    """Views of these lengths. MLX splits into ten as one graph node, but into more as one each."""
    if len(lengths) == 1:
        return [array]
    each = -(-len(lengths) // 10)
    each = 1 if each == 1 else max(each, 10)
    parts = [lengths[i : i + each] for i in range(0, len(lengths), each)]
    pieces = mx.split(array, list(itertools.accumulate(map(sum, parts[:-1]))))
    return [view for piece, part in zip(pieces, parts, strict=True) for view in _cut(piece, part)]


class Cohort(NamedTuple):
    """Packs with one rule, one multiple of the learning rate and one step count."""

    rule: refopt.Rule[Any]
    lr_scale: float
    packs: tuple[Pack, ...]

    @property
    def members(self) -> list[Member]:
        """The members of all packs."""
        return [member for pack in self.packs for member in pack.members]


def packs_of(members: Sequence[Member], rule: refopt.Rule[Any], mixable: bool) -> tuple[Pack, ...]:
    """Packs for one cohort. They depend on the set of members and not on its order.

    `mixable` says that nothing but the rule needs to know where one tensor ends.
    """
    one_kernel = rule.elementwise and not rule.narrow_state and rule.rounding == "residual"
    fewest = FEWEST if one_kernel else 1
    small, budget = (STACK_ELEMENTS,) * 2 if rule.WHOLE_TENSOR else (SMALL, PACK_ELEMENTS)
    packs, by_shape = [], defaultdict(list)
    by_dtype: dict[str, list[Member]] = defaultdict(list)
    for member in sorted(members):
        if member.sparse or not 0 < math.prod(member.shape) <= small:
            packs.append(Pack((member,)))
        else:
            by_shape[member.dtype, member.shape].append(member)
    for (dtype, shape), alike in by_shape.items():
        # Flattening a matrix and restoring it takes as many nodes as its own kernel would.
        if mixable and len(alike) < fewest and len(shape) < 2:
            by_dtype[dtype] += alike
        else:
            packs += _chunks(alike, budget, fewest)
    for leftovers in by_dtype.values():
        packs += _chunks(leftovers, budget, fewest)
    return tuple(packs)


def _chunks(members: list[Member], budget: int, fewest: int) -> Iterator[Pack]:
    """As few packs as the limits allow, with about equally many members each."""
    elements = Pack(tuple(members)).size
    count = len(members) if len(members) < fewest else min(len(members), -(-elements // budget))
    for i in range(count):
        yield Pack(tuple(members[len(members) * i // count : len(members) * (i + 1) // count]))
