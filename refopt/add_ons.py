"""What any rule can do around its own step: `maximize`, `cautious`, `lookahead` and `ema`.

Liang et al. (2024), "Cautious Optimizers: Improving Training with One Line of Code";
Chen et al. (2025), "Cautious Weight Decay";
Zhang et al. (2019), "Lookahead Optimizer: k steps forward, 1 step back".
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from refopt.arrays import Array
from refopt.state import State

S = TypeVar("S", bound=State)
Step = Callable[[Any, Array, Array, S], tuple[Array, S]]

LEAST_SHARE = 1e-3  # of the elements that a rescaled cautious step counts as moving


def downhill(rule: Any, g: Array) -> Array:
    """The gradient of what the rule minimizes."""
    return -g if rule.maximize else g


def names_by_element(rule: Any, rank: int) -> set[str]:
    """The state's arrays that have an entry for each element, and not its shape by chance."""
    shape = tuple(range(2, 2 + max(rank, 1)))
    return {name for name, a in rule.blank_state(shape).arrays().items() if a.shape == shape}


def step_with_add_ons(step: Step[S], rule: Any, x: Array, g: Array, state: S) -> tuple[Array, S]:
    """The rule's own step, made cautious, and then Lookahead and the average.

    lookahead = (k, alpha), if k divides t:     x ← slow_weights + alpha · (x − slow_weights)
                                                slow_weights ← x
    ema = decay:                                ema ← ema + (1 − decay) · (x − ema)

    If the rule has a point to evaluate that is not x, that point is what `ema` averages.
    """
    slow, ema = state.slow_weights, state.ema
    x, state = cautious_step(step, rule, x, downhill(rule, g), state)
    if rule.lookahead and state.step % rule.lookahead[0] == 0:
        x = slow = slow + rule.lookahead[1] * (x - slow)
    if rule.ema is not None:
        ema = ema + (1 - rule.ema) * (rule.point_to_evaluate(x, state) - ema)
    slow, ema = slow if rule.lookahead else None, None if rule.ema is None else ema
    return x, replace(state, slow_weights=slow, ema=ema)


def cautious_step(step: Step[S], rule: Any, x: Array, g: Array, state: S) -> tuple[Array, S]:
    """The rule's step, with each element's move or decay left out where it would do harm.

    u is the move that this step would make without weight decay.

    cautious_decay:     an element has no weight decay if u · x > 0
    cautious:           mask = 0 if u · g > 0 or g = 0, and 1 otherwise; u is replaced by mask · u
    "rescaled":         mask ← mask / max(mean(mask), 0.001)
    """
    new, new_state = step(rule, x, g, state)
    if not (rule.cautious or rule.cautious_decay):
        return new, new_state
    plain, plain_state = new, new_state
    if getattr(rule, "weight_decay", 0):
        plain, plain_state = step(replace(rule, weight_decay=0.0), x, g, state)
    u = plain - x
    if rule.cautious_decay:
        spared = np.sign(u) * x > 0
        new = np.where(spared, plain, new)
        arrays: dict[str, Any] = {
            name: np.where(spared, getattr(plain_state, name), array)
            for name, array in new_state.arrays().items()
            if np.shape(array) == x.shape and name in names_by_element(rule, x.ndim)
        }
        new_state = replace(new_state, **arrays)
    if rule.cautious:
        mask = np.where((np.sign(u) * g > 0) | (g == 0), 0.0, 1.0)
        if rule.cautious == "rescaled":
            mask = mask / max(np.mean(mask), LEAST_SHARE)
        new = new + (mask - 1) * u
    return new, new_state
