"""The pictures of the lesson on momentum."""

import numpy as np

import refopt
from docs.figures.gradient_descent import START, VALLEY, plot_valley, valley_path
from docs.figures.saving import new_figure, save
from refopt.arrays import Array

PLAIN = refopt.SGD(0.075)
WITH_MOMENTUM = refopt.SGD(0.04, momentum=0.64)
BEST_PLAIN = refopt.SGD(2 / 26)
BEST_MOMENTUM = refopt.SGD(1 / 9, momentum=4 / 9)


def name_of(rule: refopt.SGD) -> str:
    momentum = f", β = {rule.momentum:.3g}" if rule.momentum else ""
    return f"SGD, η = {rule.learning_rate:.3g}{momentum}"


def step_matrices(rule: refopt.SGD, curvatures: Array) -> Array:
    """For each curvature, the 2×2 matrix by which a step multiplies (x, b), read off the rule."""
    ones, columns = np.ones_like(curvatures), []
    for x, b in ((ones, 0 * ones), (0 * ones, ones)):
        x, state = rule.step(x, curvatures * x, refopt.SGDState(1, b))
        columns.append([x, state.velocity if rule.momentum else 0 * ones])
    return np.array(columns).T


def shrink_factors(rule: refopt.SGD, curvatures: Array) -> Array:
    """For each curvature, the share of the error that a step leaves in the long run."""
    return abs(np.linalg.eigvals(step_matrices(rule, curvatures))).max(axis=1)


def distances(rule: refopt.SGD, steps: int = 100) -> Array:
    """The distance to the minimum after each step, as a share of that at the start."""
    return np.linalg.norm(valley_path(rule, steps), axis=1) / np.linalg.norm(START)


def draw_valley() -> None:
    figure = new_figure(4.2)
    for i, axes in enumerate(figure.subplots(2, sharex=True)):
        rule = (PLAIN, WITH_MOMENTUM)[i]
        plot_valley(axes, valley_path(rule), name_of(rule), f"C{i}", 1.3)
    save(figure, "momentum-valley")


def draw_factors() -> None:
    figure, curvatures = new_figure(), np.linspace(0, 28, 561)
    left, right = figure.subplots(1, 2)
    for rule in (BEST_PLAIN, BEST_MOMENTUM):
        left.plot(curvatures, shrink_factors(rule, curvatures), label=name_of(rule))
        right.semilogy(distances(rule))
    left.axvspan(*VALLEY, color="0.93", label="h from 1 to 25")
    left.set(xlabel="curvature h", ylabel="share of the error left by a step", ylim=(0, 1.2))
    right.set(xlabel="step t", ylabel="share of the distance left", ylim=(1e-6, 2))
    right.grid(color="0.9")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    save(figure, "momentum-factors")


def draw() -> None:
    draw_valley()
    draw_factors()
