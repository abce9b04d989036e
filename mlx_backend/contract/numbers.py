"""Numeric hyperparameters as data. Each group has one vector of them, which a step reads.

A number's place in the vector depends only on the class of the rule, so kernels never hold one.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import mlx.core as mx

import refopt
from refopt.arrays import Kind
from refopt.registry import state_type
from refopt.validation import DecayRate, field_types


class Decay(NamedTuple):
    """The weights of a moving average. `rest` is 1 − `kept`, formed before rounding to float32."""

    kept: mx.array
    rest: mx.array


class Place(NamedTuple):
    """Where a number is in the vector. A decay rate is followed by its `rest`."""

    offset: int
    decays: bool

    def entries(self, value: Any) -> list[Any]:
        """What the vector holds for this value, from `offset` on."""
        return [value, 1 - value] if self.decays else [value]


@dataclasses.dataclass
class Rates:
    """A group's rate is `lr_scale` times the optimizer's, or with `has_own_rate` times its own.

    A step that can be skipped multiplies its gradients by `unscaling`, to undo a loss scale.
    """

    lr_scale: float
    has_own_rate: float
    unscaling: float = 1.0


def places(kind: Any) -> dict[str, tuple[Place, ...]]:
    """For a rule's class, the place of each hyperparameter that is a float or a pair of them."""
    return _places(kind)


@functools.cache
def _places(kind: Any) -> dict[str, tuple[Place, ...]]:
    found, offset = {}, 0
    owners: list[Any] = [Rates, refopt.Clipping, kind]
    for owner in owners:
        for name, annotated in field_types(owner).items():
            own = []
            for annotation in _floats_in(annotated):
                own.append(Place(offset, annotation == DecayRate))
                offset += 1 + own[-1].decays
            if own:
                found[name] = tuple(own)
    return found


def _floats_in(annotation: Any) -> Iterator[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is float or (origin is Annotated and arguments[0] is float):
        yield annotation
    elif origin in (tuple, typing.Union, types.UnionType):
        for argument in arguments:
            yield from _floats_in(argument)


def vector_number(group: int | None) -> int:
    """Which of the vectors is this group's. The first is for parameters in no group."""
    return 0 if group is None else group + 1


def values_in(settings: refopt.Optimizer, group: int | None) -> tuple[type, dict[str, Any]]:
    """The class of a group's rule, and all settings that apply to the group."""
    rule, rates = settings.rule, Rates(1.0, False)
    if group is not None:
        own = settings.groups[group]
        rule, rates = own.rule_beside(rule), Rates(own.lr_scale, "learning_rate" in own.settings)
    return type(rule), vars(rates) | settings.clipping.settings() | rule.settings()


def vectors_of(settings: refopt.Optimizer) -> list[mx.array]:
    """The vector of every group."""
    return [
        vector_of(*values_in(settings, group)) for group in [None, *range(len(settings.groups))]
    ]


def vector_of(kind: type, values: dict[str, Any]) -> mx.array:
    """The vector with these values. None counts as 0."""
    entries = []
    for name, own in places(kind).items():
        given = values[name] or [None] * len(own) if len(own) > 1 else [values[name]]
        for place, value in zip(own, given, strict=True):
            entries += place.entries(float(value or 0))
    return mx.array(entries)


def tree_value_names(kind: Any) -> list[str]:
    """The names of the numbers that a rule shares over the whole tree."""
    return state_type(kind).names_of(Kind.TREE_VALUE)


def placeholder_vector(kind: type) -> mx.array:
    """A vector that is long enough for any step of the rule, for tracing."""
    return mx.ones(_length(places(kind)) + 1 + len(tree_value_names(kind)))


def _length(own: dict[str, tuple[Place, ...]]) -> int:
    last = max(entries[-1] for entries in own.values())
    return last.offset + 1 + last.decays


def with_appended(vector: mx.array, numbers: mx.array) -> mx.array:
    """The vector with what `Numbers.appended` or `Numbers.tree` reads."""
    return mx.concatenate([vector, numbers.astype(vector.dtype).reshape(-1)])


def written(vector: mx.array, place: Place, value: float | mx.array) -> mx.array:
    """A copy of the vector with one number changed."""
    entries, copy = place.entries(value), vector.astype(vector.dtype)
    new = mx.stack(entries) if isinstance(value, mx.array) else mx.array(entries)
    copy[place.offset : place.offset + len(entries)] = new
    return copy


def unscaling_by(vector: mx.array, scale: mx.array) -> mx.array:
    """A copy of the vector for a step whose gradients are `scale` times too large."""
    return written(vector, places(refopt.SGD)["unscaling"][0], 1 / scale)  # alike for all rules


def entry(vector: mx.array, offset: int) -> mx.array:
    """One number, as a view. Indexing with an integer would be a dispatch."""
    return vector[offset : offset + 1].reshape(())


class Numbers:
    """A vector's numbers as attributes, such as `numbers.eps` and `numbers.betas[0].rest`."""

    def __init__(self, kind: type, vector: mx.array) -> None:
        self._kind, self._places, self._vector = kind, places(kind), vector

    @property
    def appended(self) -> mx.array:
        """What a step has put after the hyperparameters, which is a learned curvature."""
        return entry(self._vector, _length(self._places))

    @property
    def tree(self) -> types.SimpleNamespace:
        """The rule's TreeValues, which a step has put there instead."""
        names = enumerate(tree_value_names(self._kind), _length(self._places))
        return types.SimpleNamespace(**{name: entry(self._vector, at) for at, name in names})

    def without_decay(self) -> "Numbers":
        """The same numbers, but with a `weight_decay` of 0."""
        other, (place,) = Numbers(self._kind, self._vector), self._places["weight_decay"]
        zero = mx.array(0.0)
        vars(other)["weight_decay"] = Decay(zero, 1 - zero) if place.decays else zero
        return other

    def __getattr__(self, name: str) -> Any:
        values = [
            Decay(entry(self._vector, offset), entry(self._vector, offset + 1))
            if decays
            else entry(self._vector, offset)
            for offset, decays in self._places[name]
        ]
        vars(self)[name] = tuple(values) if len(values) > 1 else values[0]
        return vars(self)[name]
