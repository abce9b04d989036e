"""The pictures of the lesson on RMSprop."""

from typing import Any

import numpy as np

import refopt
from docs.figures.gradient_descent import trajectory
from docs.figures.saving import new_figure, save
from refopt.arrays import Array
from refopt.rule import Rule

CANYON = np.diag([1.0, 10_000.0])
MOMENTUM = refopt.SGD(1e-4, momentum=0.98)
ADAGRAD = refopt.Adagrad(0.03)
RMSPROP = refopt.RMSprop(0.03, alpha=0.9)
RMSPROP_NAME = f"RMSprop, η = {RMSPROP.learning_rate}, α = {RMSPROP.alpha}"
FALLING_GRADIENTS = np.repeat([1.0, 0.1], 100)


def canyon_path(rule: Rule[Any], steps: int = 100) -> Array:
    """A rule's way from (1, 1) on a loss whose condition number is 10,000."""
    return trajectory(rule, [1.0, 1.0], lambda x, t: CANYON @ x, steps)


def moves(rule: Rule[Any], gradients: Array) -> Array:
    """How far each of these gradients in turn moves a parameter down, in units of the rate."""
    start = np.zeros_like(gradients[0])
    path = trajectory(rule, start, lambda x, t: gradients[t - 1], len(gradients))
    return -np.diff(path, axis=0) / rule.learning_rate


def draw_canyon() -> None:
    figure = new_figure()
    panels = figure.subplots(1, 2, sharey=True)
    momentum_name = f"SGD, η = {MOMENTUM.learning_rate}, β = {MOMENTUM.momentum}"
    rules: dict[str, Rule[Any]] = {momentum_name: MOMENTUM, RMSPROP_NAME: RMSPROP}
    for axes, (name, rule) in zip(panels, rules.items(), strict=True):
        flat, steep = canyon_path(rule).T
        axes.axhline(0, color="0.8", linewidth=1)
        axes.plot(flat, linewidth=4, label="$x_1$, curvature 1")
        axes.plot(steep, linewidth=1.2, label="$x_2$, curvature 10,000")
        axes.set(title=name, xlabel="step t", ylabel="coordinate (the minimum is at 0)")
        axes.label_outer()
    panels[1].legend(loc="lower right")
    save(figure, "rmsprop-canyon")


def draw_forgetting() -> None:
    figure, t = new_figure(), np.arange(1, len(FALLING_GRADIENTS) + 1)
    axes = figure.subplots()
    axes.semilogy(
        t, moves(ADAGRAD, FALLING_GRADIENTS), label=f"Adagrad, η = {ADAGRAD.learning_rate}"
    )
    axes.semilogy(t, moves(RMSPROP, FALLING_GRADIENTS), label=RMSPROP_NAME)
    axes.axvspan(100.5, t[-1], color="0.93")
    axes.text(50, 4, "the gradient is 1", ha="center")
    axes.text(150, 4, "the gradient is 0.1", ha="center")
    axes.set(xlabel="step t", ylabel="length of the step ÷ η", xlim=(0, t[-1]), ylim=(5e-3, 7))
    axes.legend(loc="lower left")
    save(figure, "rmsprop-forgetting")


def draw() -> None:
    draw_canyon()
    draw_forgetting()
