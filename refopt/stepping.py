"""What happens around every rule's `init` and `step`: checks, dtypes, starts and add-ons."""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from refopt import add_ons, storage
from refopt.arrays import Array, Kind, Shape, as_floats, as_pairs, filled, from_pairs
from refopt.rows import RowGradient, gradient_as_pairs, step_rows
from refopt.state import State

if TYPE_CHECKING:
    from refopt.rule import Rule

S = TypeVar("S", bound=State)
Totals = dict[str, Array]


def check_gradient_shape(parameter: Shape, gradient: Shape) -> None:
    """Raise unless the shapes are equal: broadcasting a gradient hides mistakes."""
    if gradient != parameter:
        raise ValueError(f"the gradient has shape {gradient}, but the parameter has {parameter}")


@functools.lru_cache(maxsize=1024)
def blank_state_of(rule: Rule[S], shape: Shape) -> S:
    """See `Rule.blank_state`. Every step checks against it, so it is cached."""
    unknown_rate = copy.copy(rule)
    vars(unknown_rate)["learning_rate"] = math.nan
    blank = _first_state(unknown_rate, filled(shape, math.nan))
    for name in unstarted(blank):
        if blank.kinds()[name] not in (Kind.WEIGHTS, Kind.EXACT):
            raise TypeError(
                f"{type(blank).__name__}: {name} starts from the parameter or the rate, "
                "so it must be marked Exact"
            )
    for name, value in blank.tree_values().items():
        if value.shape:
            raise TypeError(f"{type(blank).__name__}: the TreeValue {name} must be one number")
    return blank


def unstarted(blank: State) -> list[str]:
    """The names of the arrays of a blank state that get their values from the first step."""
    return [name for name, a in blank.arrays().items() if a.size and np.isnan(a.flat[0])]


def _first_state(rule: Rule[S], x: Array) -> S:
    state = inspect.unwrap(type(rule).init)(rule, x)
    for name in state.names_of(Kind.WEIGHTS):
        start = getattr(state, name)
        if not (start is None or start is x or np.array_equal(start, x, equal_nan=True)):
            raise TypeError(f"{type(state).__name__}: {name} does not start as x: mark it Exact")
    slow, ema = x if rule.lookahead else None, None if rule.ema is None else x
    return replace(state, slow_weights=slow, ema=ema)


def _started(rule: Rule[S], x: Array, state: S) -> S:
    """The state, in which whatever has not started yet starts from x."""
    if not (names := unstarted(rule.blank_state(x.shape))):
        return state
    first, old = _first_state(rule, x).arrays(), state.arrays()
    arrays: dict[str, Any] = {
        name: np.where(np.isnan(old[name]), first[name], old[name]) if name in old else first[name]
        for name in names
    }
    return replace(state, **arrays)


def _finite_in_float64(rule: Rule[S], x: Array, state: S) -> tuple[Array, S]:
    wide, state = storage.widen(x, state)
    return np.where(np.isinf(x) & (rule.coupled_axes == 0), 0, wide), state


def wrapped(checked: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(rule: Any, *args: Any, **kwargs: Any) -> Any:
        is_outermost = getattr(type(rule), method.__name__) is wrapper  # and not called by `super`
        call = functools.partial(checked, method) if is_outermost else method
        return call(rule, *args, **kwargs)

    return wrapper


def check_complex(rule: Rule[Any], elementwise: bool) -> None:
    """Raise if the rule cannot update a complex parameter."""
    if not elementwise:
        raise TypeError(
            f"this {type(rule).__name__} is not elementwise, so it takes no complex parameter. "
            "Give that to a rule such as AdamW with a Group"
        )


def checked_init(_: Callable[..., S], rule: Rule[S], x: Array) -> S:
    """What happens around every rule's `init`."""
    if np.iscomplexobj(x):
        check_complex(rule, rule.elementwise)
        x = as_pairs(x)
    x = as_floats("the parameter", x)
    rule.check_parameter(x.shape, x.dtype.name)
    rule.check_start(x)
    wide = x.astype(np.float64)
    state = _first_state(rule, np.where(np.isinf(x), 0, wide))
    return storage.store(wide, state, x.dtype, rule.state_dtype, rule.rounding)[1]


def checked_step(
    step: Callable[..., Any],
    rule: Rule[S],
    x: Array,
    g: Any,
    state: S,
    totals: Totals | None = None,
) -> tuple[Array, S]:
    """What happens around every rule's `step`. Without `totals`, x is the whole tree."""
    if np.iscomplexobj(x):
        return _complex_step(rule, x, g, state, totals)
    step = functools.partial(_whole_step, step, totals)
    x = as_floats("the parameter", x)
    rule.check_parameter(x.shape, x.dtype.name)
    rule.check_state(x.shape, state)
    # An array that was switched on since the last step starts now.
    state = replace(state, **rule.blank_state(x.shape).arrays() | state.arrays())
    if isinstance(g, RowGradient):
        rule.check_row_gradient(x.shape, rule.works_by_row(x.shape))
        return step_rows(rule.step, x, g, state)
    g = as_floats("the gradient", g)
    check_gradient_shape(x.shape, g.shape)
    wide, state = storage.widen(x, state)
    if x.size:
        # An infinite element, as in an attention mask, counts as 0 and stays as it is.
        infinite = np.isinf(x) & (rule.coupled_axes == 0)
        new, state = step(rule, np.where(infinite, 0, wide), g.astype(np.float64), state)
        new = np.where(infinite, x, new)
    else:
        new, state = wide, replace(state, step=state.step + 1)
    return storage.store(new, state, x.dtype, rule.state_dtype, rule.rounding)


def _whole_step(
    step: Callable[..., Any], totals: Totals | None, rule: Rule[S], x: Array, g: Array, state: S
) -> tuple[Array, S]:
    state = _started(rule, x, state)
    if state.tree_values():
        state = rule.combine(totals or totals_of(rule, x, g, state), state)
    return add_ons.step_with_add_ons(step, rule, x, g, state)


def totals_of(rule: Rule[S], x: Array, g: Array, state: S) -> Totals:
    """One parameter's share of the sums that `combine` gets. A complex one comes as pairs."""
    x, state = _finite_in_float64(rule, x, state)
    terms = rule.measure(x, add_ons.downhill(rule, g), _started(rule, x, state))
    return {name: np.sum(term) for name, term in terms.items()}


def _complex_step(
    rule: Rule[S], z: Array, g: Any, state: S, totals: Totals | None
) -> tuple[Array, S]:
    check_complex(rule, rule.elementwise)
    if isinstance(g, RowGradient):
        rule.check_row_gradient(np.shape(z), rule.works_by_row(np.shape(z)))
    else:
        check_gradient_shape(np.shape(z), np.shape(g))
    pairs, state = rule.step(as_pairs(z), gradient_as_pairs(g), state, totals)  # type: ignore[call-arg]
    return from_pairs(pairs), state


def checked_evaluation(rule: Rule[S], x: Array, state: S) -> Array:
    """See `Rule.evaluation_parameters`."""
    if np.iscomplexobj(x):
        return from_pairs(rule.evaluation_parameters(as_pairs(x), state))
    x = as_floats("the parameter", x)
    rule.check_state(x.shape, state)
    wide, state = _finite_in_float64(rule, x, state)
    state = _started(rule, wide, state)
    point = rule.point_to_evaluate(wide, state)
    if rule.ema is not None:
        point = rule.projected(state.ema)  # type: ignore[arg-type]
    elif rule.lookahead and point is wide:
        point = state.slow_weights  # type: ignore[assignment]
    return np.where(np.isinf(x), x, point).astype(x.dtype)
