"""Makes the reference's description of a user's `Rule`: its settings, and its first state."""

import dataclasses
import inspect
import typing
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.contract.numbers import Rates
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.signatures import Shared
from mlx_backend.rules.own_update import first_values, own_settings, starting_late
from refopt.arrays import Array, Kind, filled
from refopt.state import kind_marked

RESERVED = {*Shared.__annotations__, *vars(refopt.State()), *Rates.__annotations__}


class Declared(NamedTuple):
    """An annotation in a user's class, and the value beside it."""

    annotation: Any
    default: Any


def declared_in(kind: Any, owners: list[type]) -> dict[str, Declared]:
    """The settings and arrays of a class, with those of its bases among `owners`."""
    hints = typing.get_type_hints(kind, include_extras=True)
    found: dict[str, Declared] = {}
    for owner in reversed(owners):
        found |= vars(owner).get("_declared", {})
        for name in [*inspect.get_annotations(owner), *found]:
            if typing.get_origin(hints[name]) is not typing.ClassVar and name != "SPEC":
                before = found[name].default if name in found else dataclasses.MISSING
                found[name] = Declared(hints[name], vars(owner).get(name, before))
    for name, value in vars(kind).items():
        if name not in hints and (name == "learning_rate" or name in Shared.__annotations__):
            raise TypeError(f"{kind.__name__}: {name} = {value!r} has no annotation")
    kind._declared = found
    return found


def spec_from(kind: Any, declared: dict[str, Declared]) -> Any:
    """A subclass of `refopt.Rule` that has everything but a `step`."""
    arrays = {name: own for name, own in declared.items() if kind_marked(own.annotation)}
    settings = {name: own for name, own in declared.items() if name not in arrays}
    _check_names(kind, arrays, settings)
    state = dataclasses.make_dataclass(
        f"{kind.__name__}State",
        [(name, own.annotation) for name, own in arrays.items()],
        bases=(refopt.State,),
        frozen=True,
        eq=False,
        kw_only=True,
    )

    def init(rule: Any, x: Array) -> Any:
        return state(**_first_arrays(kind, rule, arrays, x))

    def step(rule: Any, x: Array, g: Array, state: Any) -> Any:
        raise TypeError(f"{kind.__name__} has no twin in NumPy, so it runs only on MLX")

    if "learning_rate" in settings:  # which is never negative
        settings["learning_rate"] = settings["learning_rate"]._replace(
            annotation=refopt.NonNegative
        )
    spec = dataclasses.make_dataclass(
        kind.__name__,
        [(name, own.annotation, own.default) for name, own in settings.items()],
        bases=(refopt.Rule[state],),  # type: ignore[valid-type]
        namespace={
            "init": init,
            "step": step,
            "HAS_TWIN": False,
            "State": state,
            "__doc__": kind.__doc__,
        },
        frozen=True,
    )
    spec.__module__ = state.__module__ = kind.__module__
    spec.__qualname__ = f"{kind.__qualname__}.SPEC"  # where `pickle` finds it
    state.__qualname__ = f"{spec.__qualname__}.State"
    spec()  # the defaults must be valid
    return spec


def _check_names(kind: Any, arrays: dict[str, Declared], settings: dict[str, Declared]) -> None:
    for name, own in (arrays | settings).items():
        owner = refopt.State if name in arrays else refopt.Rule
        is_taken = name in RESERVED or hasattr(RuleOptimizer, name) or hasattr(owner, name)
        if is_taken and (name != "learning_rate" or name in arrays):
            raise TypeError(f"{kind.__name__}: the name {name} has another use. Choose another")
        if name in settings and own.default is dataclasses.MISSING:
            raise TypeError(
                f"{kind.__name__}: {name} needs a default if it is a setting. If it is an array of "
                "the state, annotate it as FirstMoment, SecondMoment, Weights or Exact"
            )
        if kind_marked(own.annotation) is Kind.WEIGHTS and own.default is not dataclasses.MISSING:
            raise TypeError(f"{kind.__name__}: {name} is Weights, and so starts as the parameter")


def _first_arrays(kind: Any, rule: Any, arrays: dict[str, Declared], x: Array) -> dict[str, Array]:
    first, kinds = {}, {name: kind_marked(own.annotation) for name, own in arrays.items()}
    for name, (_, default) in arrays.items():
        shape = () if kinds[name] is Kind.TREE_VALUE else x.shape
        value = 0.0 if default is dataclasses.MISSING else default
        first[name] = x if kinds[name] is Kind.WEIGHTS else filled(shape, value)
    settings = {name: getattr(rule, name) for name in own_settings(rule)}
    late = starting_late(kind, settings, list(arrays), x.shape)
    for name, array in first_values(kind, settings, list(arrays), mx.zeros(x.shape)).items():
        if kinds[name] is Kind.WEIGHTS:
            raise TypeError(f"{kind.__name__}: {name} is Weights, and so starts as the parameter")
        first[name] = filled(array.shape, np.nan) if name in late else _as_data(array)
    return first


def _as_data(array: mx.array) -> Array:
    """In float64. If all its elements are equal, it takes no memory."""
    values = np.array(array.astype(mx.float32))
    is_uniform = values.size and values.min() == values.max()
    return filled(values.shape, values.flat[0]) if is_uniform else values.astype(np.float64)
