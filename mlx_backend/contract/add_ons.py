"""What happens around any rule's update. `refopt.add_ons` has the equations."""

from typing import Any

import mlx.core as mx

from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.switches import Switches
from mlx_backend.contract.update import Coefficients, Scalars, finite_part, update_of
from mlx_backend.kernels.sums import total
from mlx_backend.kernels.workarounds import kernel_input
from refopt.add_ons import LEAST_SHARE, names_by_element
from refopt.arrays import Kind
from refopt.registry import state_type

UNDECAYED = "undecayed "  # in front of the coefficients of a step without weight decay


def coefficients(rule: Any, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
    """The rule's coefficients, and under names with a space those of its add-ons."""
    update = update_of(type(rule))
    named = update.coefficients(rule, numbers, lr, t)
    if _steps_twice(rule):
        plain = update.coefficients(rule, numbers.without_decay(), lr, t)
        named |= {UNDECAYED + name: value for name, value in plain.items()}
    if rule.lookahead:
        period, share = numbers.lookahead
        named |= {"lookahead period": mx.maximum(period, 1), "lookahead share": share}
    if rule.ema:
        named["ema share"] = numbers.ema.rest
    return named


def start(switches: Switches, coef: Coefficients, x: mx.array, state: Moments) -> None:
    """Give their first values to the arrays that start from the parameter or from the rate."""
    rule, finite = switches.rule, finite_part(x)
    first = dict.fromkeys(state_type(type(rule)).names_of(Kind.WEIGHTS), finite)
    first |= update_of(type(rule)).start(rule, coef, finite)
    for name in filter(state.old.__contains__, first):
        state.put(name, mx.where(mx.isnan(state[name]), first[name], state[name]))


def terms(
    switches: Switches, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
) -> dict[str, mx.array]:
    """What the rule sums over the whole tree."""
    rule = switches.rule
    start(switches, coef, x, state)
    return update_of(type(rule)).measure(rule, coef, x, -g if rule.maximize else g, state)


def updated(
    switches: Switches, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
) -> mx.array:
    """The new parameter."""
    rule, own = switches.rule, vars(coef)
    start(switches, coef, x, state)
    x = _cautiously_updated(switches, coef, x, -g if rule.maximize else g, state)
    if rule.lookahead:
        slow = state["slow_weights"]
        is_due = state.step % own["lookahead period"].astype(mx.uint64) == 0
        drawn_back = slow + own["lookahead share"] * (finite_part(x) - slow)
        state.put("slow_weights", mx.where(is_due, drawn_back, slow))
        x = mx.where(is_due & (mx.abs(x) < mx.inf), drawn_back, x)
    if rule.ema:
        point = update_of(type(rule)).point_to_evaluate(rule, coef, x, state)
        state.put("ema", state["ema"] + own["ema share"] * (finite_part(point) - state["ema"]))
    return x


def evaluated(switches: Switches, coef: Coefficients, x: mx.array, state: Moments) -> mx.array:
    """See `refopt.Rule.evaluation_parameters`."""
    rule, update = switches.rule, update_of(type(switches.rule))
    start(switches, coef, x, state)
    point = update.point_to_evaluate(rule, coef, x, state)
    if rule.ema:
        point = update.projected(rule, coef, state["ema"])
    elif rule.lookahead and point is x:
        point = state["slow_weights"]
    return mx.where(mx.abs(x) < mx.inf, point, x)


def _steps_twice(rule: Any) -> bool:
    is_cautious = rule.cautious or rule.cautious_decay
    decays = hasattr(rule, "weight_decay")
    return bool(is_cautious and decays and not update_of(type(rule)).only_shrinks(rule))


def _cautiously_updated(
    switches: Switches, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
) -> mx.array:
    rule: Any = switches.rule
    update, before = update_of(type(rule)).update, state.fork()
    new = plain = update(rule, coef, x, g, state)
    if not (rule.cautious or rule.cautious_decay):
        return new
    if _steps_twice(rule):
        named = {k.removeprefix(UNDECAYED): v for k, v in vars(coef).items() if UNDECAYED in k}
        plain = update(rule, Coefficients(**named), x, g, before)
    elif hasattr(rule, "weight_decay"):
        plain, before = new + (1 - coef.keep) * finite_part(x), state
    u = finite_part(plain - x)
    if rule.cautious_decay:
        spared = mx.sign(u) * x > 0
        new = mx.where(spared, plain, new)
        for name, array in state.written.items() if before is not state else ():
            if array.shape == x.shape and name in names_by_element(switches.example, x.ndim):
                state.put(name, mx.where(spared, before[name], array))
    if rule.cautious:
        mask = mx.where((mx.sign(u) * g > 0) | (g == 0), 0.0, 1.0)
        if rule.cautious == "rescaled":
            share = total(mask.reshape(-1)).reshape(()) * kernel_input(1 / mask.size)
            mask = mask / mx.maximum(share, LEAST_SHARE)
        new = new + (mask - 1) * u
    return new
