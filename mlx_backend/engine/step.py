"""The arithmetic of one step on arrays: clip, decode, update, encode, and keep or discard.

A generated kernel and MLX's graph both run these functions. They differ only in what they pass.
"""

import copy
import enum
from dataclasses import dataclass, field
from typing import Any, Self

import mlx.core as mx

import refopt
from mlx_backend.engine.clipping import clip_factor
from mlx_backend.engine.update import Coefficients, update_of
from mlx_backend.kernels.dtypes import widened
from mlx_backend.state.fields import Fields
from mlx_backend.state.moments import Moments
from mlx_backend.state.numbers import Numbers, places
from refopt.arrays import Shape
from refopt.clipping import LARGEST_NORM, LIMITS


class Hidden(enum.Enum):
    """Stands for a number whose value is data. It is true, and takes part in no arithmetic."""

    NUMBER = enum.auto()


@dataclass(frozen=True)
class Switches:
    """All that decides a step's arithmetic. Steps with equal switches share their kernels.

    Attributes:
        example: One of the rules that have these switches, to tell what state they keep.
    """

    rule: refopt.Rule[Any]
    clipping: refopt.Clipping
    example: refopt.Rule[Any] = field(compare=False)

    @classmethod
    def of(cls, rule: refopt.Rule[Any], clipping: refopt.Clipping) -> Self:
        """The switches of these settings."""
        numbers, switches = places(type(rule)), update_of(type(rule)).SWITCHES
        hidden: list[Any] = [copy.copy(rule), copy.copy(clipping)]
        for settings in (part.__dict__ for part in hidden):
            for name in numbers.keys() & settings.keys():
                is_off = settings[name] is None or (name in switches and not settings[name])
                settings[name] = None if is_off else Hidden.NUMBER
        return cls(hidden[0], hidden[1], rule)


def coefficients(
    switches: Switches, vector: mx.array, learning_rate: mx.array, t: mx.array, grad_norm: Any
) -> dict[str, mx.array]:
    """The scalars of step t, from a vector of numbers. If t is a vector, some of them are too."""
    kind, clipping = type(switches.rule), switches.clipping
    numbers = Numbers(kind, vector)
    lr = numbers.lr_scale * mx.where(numbers.has_own_rate > 0, numbers.learning_rate, learning_rate)
    named = update_of(kind).coefficients(switches.rule, numbers, lr, t.astype(mx.float32))
    if clipping.max_grad_norm:
        named["clip_factor"] = clip_factor(numbers.max_grad_norm, grad_norm + numbers.clip_eps)
    elif clipping.max_tensor_norm:
        named |= {"clip_limit": numbers.max_tensor_norm, "clip_eps": numbers.clip_eps}
    elif clipping.max_grad_value:
        named["clip_limit"] = numbers.max_grad_value
    return {name: v if isinstance(v, mx.array) else mx.array(v) for name, v in named.items()}


def is_taken(
    rule: refopt.Rule[Any], clipping: refopt.Clipping, vector: mx.array, grad_norm: mx.array
) -> mx.array:
    """Whether a step that skips bad gradients is taken. See `refopt.Clipping.refuses`."""
    name = next((name for name in LIMITS if getattr(clipping, name)), None)
    if name is None:
        return grad_norm < LARGEST_NORM
    limit = getattr(Numbers(type(rule), vector), name)
    return grad_norm < mx.where(limit < LARGEST_NORM, mx.inf, LARGEST_NORM)


def stepped(
    switches: Switches,
    coef: Coefficients,
    state: Moments,
    x: mx.array,
    g: mx.array,
    tensor_norm: Any,
    accepted: mx.array | None,
) -> tuple[mx.array, Fields]:
    """The new parameter and its new fields. Where the step is not `accepted`, the old ones."""
    clipping, g = switches.clipping, widened(g)
    if clipping.max_grad_norm:
        g = g * coef.clip_factor
    elif clipping.max_tensor_norm:
        g = g * clip_factor(coef.clip_limit, tensor_norm + coef.clip_eps)
    elif clipping.max_grad_value:
        g = mx.clip(g, -coef.clip_limit, coef.clip_limit)
    master, update = state.master(x), update_of(type(switches.rule)).update
    new = state.rounded(update(switches.rule, coef, master, g.astype(master.dtype), state), x.dtype)
    if accepted is None:
        return new, state.new

    def chosen(new: mx.array, old: mx.array) -> mx.array:
        return mx.where(along_first_axis(accepted, old.shape), new, old)

    return chosen(new, x), {name: chosen(state.new[name], old) for name, old in state.old.items()}


def along_first_axis(value: mx.array, shape: Shape) -> mx.array:
    """A scalar, or one value for each parameter of a batch, for an array of this shape."""
    return value.reshape(-1, *[1] * (len(shape) - 1)) if value.ndim else value
