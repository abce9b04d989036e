"""The pictures of the lesson on Adam."""

from typing import Any

import numpy as np

import refopt
from docs.figures.gradient_descent import trajectory
from docs.figures.rmsprop import moves
from docs.figures.saving import new_figure, save
from refopt.arrays import Array
from refopt.rule import Rule

RATE, DECAY = 0.01, 0.1
RMSPROP = refopt.RMSprop(RATE)
ADAM = refopt.Adam(RATE)
UNCORRECTED = refopt.Adam(RATE, bias_correction=False)
COUPLED = refopt.Adam(RATE, weight_decay=DECAY)
DECOUPLED = refopt.AdamW(RATE, weight_decay=DECAY)
GRADIENT_SIZES = np.array([0.2, 5.0])


def noisy_moves(rule: Rule[Any]) -> Array:
    """200 steps, in units of the rate, under gradients of mean 1 and standard deviation 2."""
    return moves(rule, np.random.default_rng(0).normal(1, 2, 200))


def steady_moves(rule: Rule[Any], steps: int = 3000) -> Array:
    """The steps, in units of the rate, under a gradient that never changes."""
    return moves(rule, np.ones(steps))


def decaying_weights(rule: Rule[Any]) -> Array:
    """Two weights whose gradients flip sign in every step, so that only decay takes them far."""
    return trajectory(rule, np.ones(2), lambda x, t: (-1) ** t * GRADIENT_SIZES, 1000)


def draw_noise() -> None:
    figure = new_figure()
    axes = figure.subplots()
    axes.axhline(0, color="0.6", linewidth=1)
    for rule, name, width in (
        (RMSPROP, f"RMSprop, η = {RATE}, α = {RMSPROP.alpha}", 1),
        (ADAM, f"Adam, η = {RATE}", 2.5),
    ):
        steps = noisy_moves(rule)
        axes.plot(np.arange(1, len(steps) + 1), steps, linewidth=width, label=name)
    axes.set(xlabel="step t", ylabel="step in the right direction ÷ η")
    axes.legend()
    save(figure, "adam-noise")


def draw_bias() -> None:
    figure = new_figure()
    axes = figure.subplots()
    for rule, name, color in ((UNCORRECTED, "without", "C3"), (ADAM, "with", "C1")):
        steps, label = steady_moves(rule), f"Adam {name} bias correction, η = {RATE}"
        axes.semilogx(np.arange(1, len(steps) + 1), steps, color=color, label=label)
    axes.set(xlabel="step t", ylabel="length of the step ÷ η", ylim=(0, 7.5))
    axes.legend()
    save(figure, "adam-bias")


def draw_decay() -> None:
    figure = new_figure()
    panels = figure.subplots(1, 2, sharey=True)
    for axes, rule, name in zip(panels, (COUPLED, DECOUPLED), ("Adam", "AdamW"), strict=True):
        for weight, size, width in zip(
            decaying_weights(rule).T, GRADIENT_SIZES, (4, 1.2), strict=True
        ):
            axes.plot(weight, linewidth=width, label=f"gradients of ±{size:g}")
        axes.set(title=f"{name}, η = {RATE}, λ = {DECAY}", xlabel="step t", ylabel="weight")
        axes.label_outer()
    panels[1].legend(loc="lower left")
    save(figure, "adam-decay")


def draw() -> None:
    draw_noise()
    draw_bias()
    draw_decay()
