"""The arithmetic of one step on arrays: clip, decode, update, encode, and keep or discard.

A generated kernel and MLX's graph both run these functions. They differ only in what they pass.
"""

from typing import Any

import mlx.core as mx

import refopt
from mlx_backend.contract import add_ons
from mlx_backend.contract.fields import Fields
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.switches import Switches
from mlx_backend.contract.update import Coefficients
from mlx_backend.kernels.dtypes import widened
from mlx_backend.kernels.norms import clip_factor
from refopt.arrays import Shape
from refopt.clipping import LARGEST_NORM, LIMITS


def coefficients(
    switches: Switches, vector: mx.array, learning_rate: mx.array, t: mx.array, grad_norm: Any
) -> dict[str, mx.array]:
    """The scalars of step t, from a vector of numbers. If t is a vector, some of them are too.

    Those that are not the rule's own have a space in their names, so that none can collide.
    """
    kind, clipping = type(switches.rule), switches.clipping
    numbers = Numbers(kind, vector)
    lr = numbers.lr_scale * mx.where(numbers.has_own_rate > 0, numbers.learning_rate, learning_rate)
    named = add_ons.coefficients(switches.rule, numbers, lr, t.astype(mx.float32))
    if clipping.max_grad_norm:
        factor = clip_factor(numbers.max_grad_norm, grad_norm + numbers.clip_eps)
        named["gradient factor"] = factor * numbers.unscaling
    elif clipping.skips:
        named["gradient factor"] = numbers.unscaling
    if clipping.max_tensor_norm:
        named |= {"clip limit": numbers.max_tensor_norm, "clip eps": numbers.clip_eps}
    elif clipping.max_grad_value:
        named["clip limit"] = numbers.max_grad_value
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
    master = state.master(x)
    g = _clipped(switches.clipping, coef, g, tensor_norm).astype(master.dtype)
    new, fields = state.stored(add_ons.updated(switches, coef, master, g, state), x.dtype)
    if accepted is None:
        return new, fields

    def chosen(new: mx.array, old: mx.array) -> mx.array:
        return mx.where(along_first_axis(accepted, old.shape), new, old)

    return chosen(new, x), {name: chosen(fields[name], old) for name, old in state.old.items()}


def measured(
    switches: Switches,
    coef: Coefficients,
    state: Moments,
    x: mx.array,
    g: mx.array,
    tensor_norm: Any,
    accepted: mx.array | None,
) -> tuple[mx.array, Fields]:
    """The same parameter, and the terms of the rule's sums, which are 0 where not `accepted`."""
    master = state.master(x)
    g = _clipped(switches.clipping, coef, g, tensor_norm).astype(master.dtype)
    terms = add_ons.terms(switches, coef, master, g, state)
    if accepted is None:
        return x, terms
    return x, {k: mx.where(along_first_axis(accepted, a.shape), a, 0) for k, a in terms.items()}


def _clipped(clipping: refopt.Clipping, coef: Coefficients, g: mx.array, norm: Any) -> mx.array:
    g, limit = widened(g), vars(coef).get("clip limit", 0)
    if (factor := vars(coef).get("gradient factor")) is not None:
        g, norm = g * factor, None if norm is None else norm * factor
    if clipping.max_tensor_norm:
        return g * clip_factor(limit, norm + vars(coef)["clip eps"])
    return mx.clip(g, -limit, limit) if clipping.max_grad_value else g


def along_first_axis(value: mx.array, shape: Shape) -> mx.array:
    """A scalar, or one value for each parameter of a batch, for an array of this shape."""
    return value.reshape(-1, *[1] * (len(shape) - 1)) if value.ndim else value
