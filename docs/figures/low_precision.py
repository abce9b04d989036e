"""The pictures of the lesson on low precision."""

from typing import Literal

import numpy as np
from ml_dtypes import bfloat16

import refopt
from docs.figures.gradient_descent import trajectory
from docs.figures.saving import new_figure, save
from refopt.arrays import Array

RATE, STEPS = 0.001, 100
GRADIENTS = np.geomspace(1e-4, 1, 400).astype(np.float16)


def climb(rounding: Literal["residual", "stochastic"], weights: int = 1) -> Array:
    """bfloat16 weights that start at 1, and that Adam raises by its rate in every step."""
    rule, start = refopt.Adam(RATE, rounding=rounding), np.ones(weights, bfloat16)
    return trajectory(rule, start, lambda x, t: -np.ones(weights), STEPS)


def climb_rounded_to_nearest() -> Array:
    """The same climb, if each step's result is rounded to bfloat16 and the rest is forgotten."""
    rule, points = refopt.Adam(RATE), [np.ones(1)]
    state = rule.init(points[0])
    for _ in range(STEPS):
        x, state = rule.step(points[-1], -np.ones(1), state)
        points.append(x.astype(bfloat16).astype(np.float64))
    return np.array(points)


def first_step_in_float16(g: Array, eps: float = 1e-8) -> Array:
    """Adam's first step in units of the rate, if every intermediate value is a float16."""
    m, v = 0.1 * g, 0.001 * g * g
    with np.errstate(divide="ignore", invalid="ignore"):
        return (m / 0.1) / (np.sqrt(v / 0.001) + eps)


def first_step(g: Array) -> Array:
    """The real rule's first step on a float16 parameter, in units of the rate."""
    rule, x = refopt.Adam(RATE), np.zeros_like(g)
    return -rule.step(x, g, rule.init(x))[0].astype(np.float64) / RATE


def draw_rounding() -> None:
    figure, t = new_figure(3.8), np.arange(STEPS + 1)
    axes = figure.subplots()
    axes.plot(t, 1 + RATE * t, "k--", linewidth=1, label="exact")
    for weight, label, color in (
        (climb("residual"), 'rounding="residual"', "C0"),
        (climb("stochastic"), 'rounding="stochastic"', "C1"),
        (climb_rounded_to_nearest(), "rounded to nearest", "C3"),
    ):
        axes.step(t, weight, where="post", color=color, label=label)
    axes.set(xlabel="step t", ylabel="bfloat16 weight")
    axes.legend(title=f"Adam, η = {RATE}")
    save(figure, "low-precision-rounding")


def draw_float16() -> None:
    figure, narrow = new_figure(), first_step_in_float16(GRADIENTS)
    axes, g, is_finite = figure.subplots(), GRADIENTS.astype(np.float64), np.isfinite(narrow)
    axes.axvspan(g[0], g[is_finite][0], color="C3", alpha=0.12)
    axes.text(7e-4, 1.1, "in float16, the step\nis infinite here", color="C3", ha="center")
    axes.semilogx(g[is_finite], narrow[is_finite], color="C3", label="all arithmetic in float16")
    axes.semilogx(g, first_step(GRADIENTS), color="C0", label="refopt.Adam")
    axes.set(xlabel="gradient g", ylabel="length of the first step ÷ η", xlim=(g[0], g[-1]))
    axes.legend(title=f"Adam, η = {RATE}")
    save(figure, "low-precision-float16")


def draw() -> None:
    draw_rounding()
    draw_float16()
