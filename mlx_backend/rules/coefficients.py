"""Coefficients and terms that several rules share."""

from typing import Any

import mlx.core as mx

from mlx_backend.contract.numbers import Decay, Numbers
from mlx_backend.contract.update import Coefficients, Scalars, finite_part


def average(name: str, decay: Decay) -> Scalars:
    """The two weights of a moving average, as `name` and `name_rest`."""
    return {name: decay.kept, f"{name}_rest": decay.rest}


def bias_correction(beta: Decay, t: mx.array) -> mx.array:
    """1 − beta^t. Subtracting the power would lose up to three of float32's seven digits."""
    is_zero = beta.rest == 1  # there the logarithm has no derivative
    correction = -mx.expm1(t * mx.log1p(-mx.where(is_zero, 0, beta.rest)))
    return mx.where(is_zero, mx.where(t == 1, beta.rest, 1), correction)


def decayed_rate(lr: mx.array, numbers: Numbers, t: mx.array) -> mx.array:
    """lr / (1 + (t − 1) · lr_decay)"""
    return lr / (1 + (t - 1) * numbers.lr_decay)


def warmed_up(t: mx.array, steps: mx.array) -> mx.array:
    """min(1, t / steps), and exactly 1 from the last step of a warm-up on."""
    return mx.where(t < steps, t / mx.maximum(steps, 1), 1)


def velocity(
    momentum: mx.array, gain: mx.array | float, lookahead: mx.array | float | None
) -> Scalars:
    """The weights for `accelerated`. While the momentum is 0, they make the velocity rest.

    `gain` is the gradient's weight in the velocity, and `lookahead` that in Nesterov's direction.
    """
    rests = momentum == 0
    return {
        "momentum": mx.where(rests, 1, momentum),
        "gain": mx.where(rests, 0, gain),
        "of_gradient": mx.where(rests, 1, 0.0 if lookahead is None else lookahead),
        "of_velocity": mx.where(rests, 0, 1.0) if lookahead is None else momentum,
    }


def accelerated(coef: Coefficients, b: mx.array, g: mx.array) -> tuple[mx.array, mx.array]:
    """The new velocity, and the direction of the step."""
    b = coef.momentum * b + coef.gain * g
    return b, coef.of_velocity * b + coef.of_gradient * g


def places_of_rate(rule: Any, numbers: Numbers, lr: mx.array) -> tuple[mx.array | float, mx.array]:
    """The factor that goes into the velocity with the gradient, and the one on the direction."""
    if not rule.lr_in_buffer:
        return 1.0, lr
    return lr, mx.where(numbers.momentum == 0, lr, 1)


def weight_decay(rule: Any, numbers: Numbers, lr: mx.array) -> Scalars:
    """Decoupled decay is x ← keep · x, and coupled decay is g ← g + l2 · x."""
    if getattr(rule, "decoupled_decay", True):
        return {"keep": shrinking(lr * numbers.weight_decay)}
    return {"keep": 1.0} | coupled_decay(numbers)


def shrinking(share: mx.array) -> mx.array:
    """1 − share, but never quite 0, which would turn an infinite parameter into NaN."""
    return (1 - share) + 2.0**-125


def coupled_decay(numbers: Numbers) -> Scalars:
    """The coefficient that `with_l2` reads."""
    return {"l2": numbers.weight_decay}


def with_l2(coef: Coefficients, x: mx.array, g: mx.array) -> mx.array:
    """The gradient after coupled decay."""
    return g + finite_part(coef.l2 * x) if hasattr(coef, "l2") else g


def adam_coefficients(
    numbers: Numbers, lr: mx.array, t: mx.array, eps_hat: bool = False, corrected: bool = True
) -> Scalars:
    """With these, lr · (m / c1) / (√(v / c2) + eps) is rate · m / (√v + eps)."""
    beta1, beta2 = numbers.betas
    c1, c2 = (bias_correction(beta, t) if corrected else mx.array(1.0) for beta in (beta1, beta2))
    root = mx.sqrt(c2)
    return {
        **average("beta1", beta1),
        **average("beta2", beta2),
        "c2": c2,
        "rate": lr / c1 * root,
        "eps": numbers.eps if eps_hat else numbers.eps * root,
    }
