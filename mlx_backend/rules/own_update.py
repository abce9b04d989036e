"""Runs the methods of a user's `Rule` as the backend's `Update`."""

import contextlib
import dataclasses
import functools
import typing
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import mlx.core as mx

import refopt
from mlx_backend.contract.fields import TOP
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Decay, Numbers, places, tree_value_names
from mlx_backend.contract.update import Coefficients, Scalars, Update, finite_part
from mlx_backend.kernels.tracing import trace_of
from mlx_backend.optimizers.signatures import Shared
from mlx_backend.state.entries import EXTRAS
from refopt.arrays import Kind
from refopt.registry import state_type
from refopt.validation import field_types

METHODS = ("init_single", "apply_single", "measure", "combine", "point_to_evaluate")
Arrays = dict[str, mx.array]


class OwnState(MutableMapping[str, mx.array]):
    """The state as a user's method sees it. Only the `writable` arrays can be assigned."""

    __slots__ = ("_arrays", "_moments", "_writable", "written")  # so `state.m = 0` raises

    def __init__(self, arrays: Arrays, writable: list[str], moments: Moments | None = None):
        self.written: Arrays = {}
        self._arrays, self._writable, self._moments = arrays, writable, moments

    def __getitem__(self, name: str) -> mx.array:
        if name not in self._arrays:
            raise KeyError(f"the state has no {name!r} here, but {list(self._arrays)}")
        return self._arrays[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._arrays and name not in self._writable:
            raise KeyError(
                f"{name!r} can only be read here. `combine` assigns the TreeValues, "
                "`apply_single` the other arrays, and periodic work returns its results"
            )
        if name not in self._writable:
            raise KeyError(
                f"the state has no {name!r}. Declare each array in the class, as in "
                f"`{name}: FirstMoment`"
            )
        array = value if isinstance(value, mx.array) else mx.array(value)
        self._arrays[name] = self.written[name] = array

    def __delitem__(self, name: str) -> None:
        raise TypeError("an array of the state cannot be deleted")

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def every(self, period: int, work: Callable[[], Arrays]) -> None:
        """Assign the arrays that `work` returns in the steps 1, 1 + period and so on."""
        if self._moments is None:
            raise TypeError("periodic work belongs in apply_single")
        results = self._result_of(work)  # it is only a graph, which a step may then leave out
        self.store()
        self._moments.every(period, lambda: results)
        self._arrays |= {name: _handle(self._moments[name]) for name in results}

    def _result_of(self, work: Callable[[], Arrays]) -> Arrays:
        # An assignment inside the work would also take effect in steps that are not its turn.
        result, self._writable = OwnState({}, self._writable), []
        arrays, self._writable = work(), result._writable
        if not isinstance(arrays, dict):
            raise TypeError(f"periodic work returns arrays by name, got {type(arrays).__name__}")
        result.update(arrays)
        return result.written

    def store(self) -> None:
        """Hand the arrays to the step. All are, since `state["m"][0] = 1` assigns none."""
        for name in self._writable if self._moments else ():
            self._moments.put(name, self._arrays[name])  # type: ignore[union-attr]


def own_settings(spec: Any) -> list[str]:
    """The names of a rule's settings, without those that the backend takes care of."""
    return [f.name for f in dataclasses.fields(spec) if f.name not in Shared.__annotations__]


def stand_in(kind: type, settings: dict[str, Any]) -> Any:
    """The `self` of a user's methods: it has their class's methods, and just these values."""
    own = object.__new__(_stand_in_class(kind))
    vars(own).update(settings)
    return own


@functools.cache
def _stand_in_class(kind: type) -> Any:
    def missing(self: Any, name: str) -> None:
        raise AttributeError(f"{kind.__name__} has no {name!r} here, but {list(vars(self))}")

    def refuse(self: Any, name: str, value: Any) -> None:
        raise AttributeError(f"a rule is traced, so self.{name} would be lost: put it in the state")

    def read(name: str) -> property:
        return property(
            lambda self: vars(self)[name] if name in vars(self) else missing(self, name)
        )

    hidden = {name: read(name) for name in ("learning_rate", "step")}
    return type(kind.__name__, (kind,), hidden | {"__getattr__": missing, "__setattr__": refuse})


@contextlib.contextmanager
def explaining_branches(kind: type) -> Iterator[None]:
    """A block that says what to do if a user's method asks for a value that is being traced."""
    try:
        yield
    except ValueError as error:
        if "function transformations" not in str(error):
            raise
        raise TypeError(
            f"{kind.__name__} reads the value of an array, or of a setting that is a float, as "
            "`if` and `.item()` do. Use mx.where, or make the setting a bool or an int"
        ) from error


def first_values(kind: Any, settings: dict[str, Any], names: list[str], x: mx.array) -> Arrays:
    """What the user's `init_single` assigns."""
    state = OwnState({}, names)
    with explaining_branches(kind):
        _refuse_result("init_single", stand_in(kind, settings).init_single(x, state))
    return state.written


def starting_late(kind: Any, settings: dict[str, Any], names: list[str], shape: Any) -> list[str]:
    """The arrays that `init_single` computes from the parameter or from the rate."""
    assigned: list[str] = []

    def start(x: mx.array, rate: mx.array) -> list[mx.array]:
        values = first_values(kind, settings | {"learning_rate": rate}, names, x)
        assigned.extend(values)
        return [*values.values(), x]

    used = trace_of(start, [mx.zeros(shape), mx.array(1.0)]).inputs_used
    return [name for name, inputs in zip(assigned, used, strict=False) if inputs]


def update_from(kind: Any, spec: Any, written: set[str]) -> type[Update]:
    """The arithmetic of a user's class, which has `written` these methods of its own."""
    shared, kinds = tree_value_names(spec), state_type(spec).kinds()
    arrays = [name for name in kinds if name not in (*shared, *refopt.State.kinds())]
    _check(kind, spec, written, bool(shared))

    def numbers_of(numbers: Numbers) -> Scalars:
        named: Scalars = {name: getattr(numbers.tree, name) for name in shared}
        for name in places(spec).keys() & own_settings(spec):
            value = getattr(numbers, name)
            for position, one in enumerate(value if len(places(spec)[name]) > 1 else [value]):
                named[f"{name} {position}"] = one.kept if isinstance(one, Decay) else one
        return dict(sorted(named.items()))

    def settings_of(rule: Any, named: dict[str, Any]) -> dict[str, Any]:
        settings = {name: getattr(rule, name) for name in own_settings(spec)}
        for name, own in places(spec).items():
            if settings.get(name) is not None:
                values = tuple(named[f"{name} {position}"] for position in range(len(own)))
                settings[name] = values if len(own) > 1 else values[0]
        return settings

    def call(method: str, rule: Any, coef: Coefficients, state: Moments, *inputs: mx.array) -> Any:
        names = [name for name in arrays if name in state.old]
        # Handles of its own, since `+=` changes an array of MLX in place.
        given = {name: state[name] for name in names} | {k: vars(coef)[k] for k in shared}
        given = {name: _handle(array) for name, array in given.items()}
        is_step = method == "apply_single"
        own = OwnState(given, names, state) if is_step else OwnState(given, [])
        named = {name: _handle(value) for name, value in vars(coef).items()}
        self = stand_in(kind, settings_of(rule, named) | {"step": state.step.astype(mx.float32)})
        with explaining_branches(kind):
            result = getattr(self, method)(*map(_handle, inputs), own)
        own.store()
        return result

    class OwnUpdate(Update):
        @staticmethod
        def coefficients(rule: Any, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
            return numbers_of(numbers) | {"learning_rate 0": lr}

        @staticmethod
        def update(rule: Any, coef: Coefficients, x: mx.array, g: mx.array, state: Moments) -> Any:
            is_infinite = mx.abs(x) == mx.inf
            new = call("apply_single", rule, coef, state, g, mx.where(is_infinite, 0, x))
            fits = isinstance(new, mx.array) and new.shape == x.shape  # if not, the caller says so
            return mx.where(is_infinite, x, new) if fits else new

        @staticmethod
        def start(rule: Any, coef: Coefficients, x: mx.array) -> Arrays:
            values = first_values(
                kind, settings_of(rule, vars(coef)), [*arrays, *shared], _handle(x)
            )
            return {name: value for name, value in values.items() if kinds[name] is Kind.EXACT}

        @staticmethod
        def measure(rule: Any, coef: Coefficients, x: mx.array, g: mx.array, state: Moments) -> Any:
            terms = call("measure", rule, coef, state, g, finite_part(x))
            if not isinstance(terms, dict):
                raise TypeError(f"measure returns terms by name, got {type(terms).__name__}")
            return {name: mx.array(0.0) + term for name, term in terms.items()}

        @staticmethod
        def combine(rule: Any, numbers: Numbers, totals: Arrays) -> Arrays:
            named = numbers_of(numbers)
            settings = settings_of(rule, named)
            del settings["learning_rate"]  # each group has its own
            own = OwnState({name: mx.array(named[name]) for name in shared}, shared)
            with explaining_branches(kind):
                _refuse_result("combine", stand_in(kind, settings).combine(totals, own))
            return dict(own)

    def point_to_evaluate(rule: Any, coef: Coefficients, x: mx.array, state: Moments) -> mx.array:
        return call("point_to_evaluate", rule, coef, state, finite_part(x))

    if "point_to_evaluate" in written:
        OwnUpdate.point_to_evaluate = staticmethod(point_to_evaluate)  # type: ignore[method-assign]
    return OwnUpdate


def _refuse_result(method: str, result: Any) -> None:
    if result is not None:
        raise TypeError(f'{method} returns nothing: it assigns, as in state["name"] = value')


def _handle(array: Any) -> Any:
    return array.astype(array.dtype) if isinstance(array, mx.array) else array


def _check(kind: Any, spec: Any, written: set[str], has_tree_values: bool) -> None:
    needed = {"apply_single", *(("measure", "combine") if has_tree_values else ())}
    if spec.point_to_evaluate is not refopt.Rule.point_to_evaluate:
        needed.add("point_to_evaluate")
    if missing := sorted(needed - written):
        raise TypeError(f"{kind.__name__} must define {missing[0]}")
    if idle := sorted(written & {"measure", "combine"} - needed):
        raise TypeError(
            f"{kind.__name__} declares no TreeValue, so {idle[0]} would never be called"
        )
    for name in state_type(spec).kinds():
        if name in EXTRAS or name.endswith(TOP):
            raise TypeError(f"{kind.__name__}: the name {name} has another use. Choose another")
    for name, annotation in field_types(spec).items():
        if name in places(spec) and name in own_settings(spec) and not _is_numbers(annotation):
            raise TypeError(
                f"{kind.__name__}: a tuple with floats, as {name} is, must list two or more of "
                "them and nothing else, as tuple[float, float] does"
            )
    if hasattr(spec, "manifold"):
        raise TypeError(f"{kind.__name__}: a rule of your own cannot be one on a manifold")


def _is_numbers(annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple:
        bare = [getattr(own, "__origin__", own) for own in arguments]
        return len(bare) > 1 and set(bare) == {float}
    return all(map(_is_numbers, arguments))
