"""A rule of the user's own, written once in MLX operations."""

import dataclasses
import inspect
import typing
from typing import Any, ClassVar, TypeVar

import mlx.core as mx

import refopt
from mlx_backend.contract import update
from mlx_backend.optimizers.base import OPTIMIZERS, RuleOptimizer
from mlx_backend.optimizers.signatures import Shared
from mlx_backend.rules.own_spec import declared_in, spec_from
from mlx_backend.rules.own_update import METHODS, update_from
from refopt.registry import rule_named, rules


class Rule(RuleOptimizer):
    """The base of a rule of your own. Decorate the subclass with `register`.

    Annotations declare the settings, with their defaults, and the arrays of the state, each as a
    `FirstMoment`, `SecondMoment`, `Weights`, `Exact` or `TreeValue`. Alternatively, `SPEC` names a
    twin in NumPy that has declared both.

    The methods below are traced, and do not run in each step. They see one parameter, in float32.
    There, `self` has the settings, of which each float is an array, and `self.step`, which counts
    the parameter's steps from 1 as a float32.
    """

    WRITES_RULE = True
    _signature: ClassVar[inspect.Signature]

    def __init__(self, *args: Any, **settings: Any) -> None:
        kind = type(self)
        if OPTIMIZERS.get(vars(kind).get("SPEC")) is not kind:  # type: ignore[arg-type]
            raise TypeError(f"{kind.__name__} is not registered: decorate it with `register`")
        shared = {name: settings.pop(name) for name in Shared.__annotations__.keys() & settings}
        try:
            given = kind._signature.bind(*args, **settings).arguments
        except TypeError as error:
            raise TypeError(f"{kind.__name__}() {error}") from None
        self._configure(**given, **shared)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name) and not hasattr(Rule, name):
            raise AttributeError(f"{name} is part of the class, and no setting: annotate it as one")
        super().__setattr__(name, value)

    def init_single(self, parameter: mx.array, state: Any) -> None:
        """Give other first values, or shapes, to arrays of the state.

        Otherwise Weights start as the parameter, and any other array as zeros of its shape.
        """

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: Any) -> mx.array:
        """The new parameter. Read and assign the state's arrays as `state["name"]`."""
        raise NotImplementedError

    def measure(self, gradient: mx.array, parameter: mx.array, state: Any) -> dict[str, mx.array]:
        """With TreeValues: terms to be summed over all elements of all parameters, by name."""
        raise NotImplementedError

    def combine(self, totals: dict[str, mx.array], state: Any) -> None:
        """With TreeValues: assign their new values from those sums. `apply_single` comes next."""
        raise NotImplementedError

    def point_to_evaluate(self, parameter: mx.array, state: Any) -> mx.array:
        """What `evaluation_parameters` gives for the parameter."""
        return parameter


R = TypeVar("R", bound=type[Rule])


def register(kind: R) -> R:
    """Make a subclass of `Rule` an optimizer, and give its name to groups and checkpoints."""
    if not (isinstance(kind, type) and issubclass(kind, Rule)):
        raise TypeError(f"only a subclass of mlx_backend.Rule can be registered, got {kind!r:.60}")
    if kind in OPTIMIZERS.values():
        raise ValueError(f"{kind.__name__} is registered already")
    written = {name for name in METHODS if getattr(kind, name) is not getattr(Rule, name)}
    owners = [owner for owner in kind.__mro__ if owner not in Rule.__mro__]
    declared, twin = declared_in(kind, owners), vars(kind).get("SPEC")
    if kind.__init__ is not Rule.__init__:
        raise TypeError(f"{kind.__name__} declares its settings as annotations, not in __init__")
    if twin and declared:
        raise TypeError(f"{kind.__name__} has a twin, so declare {next(iter(declared))} there")
    spec = twin or spec_from(kind, declared)
    arithmetic = update_from(kind, spec, written)
    if spec not in rules().values():
        refopt.register(spec)
    update.implements(spec)(arithmetic)
    for name in declared.keys() & vars(kind).keys():
        delattr(kind, name)  # or the default would hide the optimizer's setting
    kind.SPEC, kind._signature, OPTIMIZERS[spec] = spec, _signature_of(spec), kind
    shared = inspect.Parameter("shared", inspect.Parameter.VAR_KEYWORD)
    shown = kind._signature.replace(parameters=[*kind._signature.parameters.values(), shared])
    typing.cast(Any, kind).__signature__ = shown
    return kind


def unregister(name: str) -> None:
    """Free the name of a rule of your own. Optimizers that were made with it must not be used."""
    spec = rule_named(name)
    refopt.unregister(name)
    update.forget(spec)
    OPTIMIZERS.pop(spec, None)


def _signature_of(spec: Any) -> inspect.Signature:
    fields = [f for f in dataclasses.fields(spec) if f.name not in Shared.__annotations__]
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter(f.name, kinds[f.kw_only is True], default=f.default) for f in fields
    ]
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))
