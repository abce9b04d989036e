"""The pictures of the lesson on gradient descent, and the valley that later lessons return to."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

import refopt
from docs.figures.saving import new_figure, save
from refopt.arrays import Array
from refopt.rule import Rule

VALLEY = np.array([1.0, 25.0])  # the curvatures along the floor and across it
START = np.array([-10.0, 1.0])
PARABOLA_RATES = (0.2, 1.7, 2.1)
VALLEY_RATES = (0.02, 0.075, 0.082)


def trajectory(
    rule: Rule[Any], start: ArrayLike, gradient: Callable[[Array, int], Array], steps: int
) -> Array:
    """The start and the parameter after each step, as rows. `gradient` is given x and t."""
    points = [np.asarray(start)]
    state = rule.init(points[0])
    for t in range(1, steps + 1):
        x, state = rule.step(points[-1], gradient(points[-1], t), state)
        points.append(x)
    return np.array(points, np.float64)


def parabola_path(rate: float, steps: int = 6) -> Array:
    """Gradient descent on x² / 2, from 1."""
    return trajectory(refopt.SGD(rate), [1.0], lambda x, t: x, steps)[:, 0]


def valley_path(rule: Rule[Any], steps: int = 25) -> Array:
    """A rule's way through the valley."""
    return trajectory(rule, START, lambda x, t: VALLEY * x, steps)


def plot_valley(axes: Axes, path: Array, label: str, color: str, half_width: float) -> None:
    """A path on the contour lines of the valley."""
    x1, x2 = np.meshgrid(np.linspace(-11, 2, 200), np.linspace(-half_width, half_width, 200))
    loss = (VALLEY[0] * x1**2 + VALLEY[1] * x2**2) / 2
    axes.contour(x1, x2, loss, np.arange(1, 18, 1.5) ** 2 / 2, colors="0.85", linewidths=0.8)
    axes.plot(*path.T, ".-", color=color, linewidth=1, label=label)
    axes.plot(0, 0, "k*", markersize=10)
    axes.set(xlabel="$x_1$, along the floor", ylabel="$x_2$, across")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), frameon=False, borderaxespad=0)
    axes.label_outer()


def draw_parabola() -> None:
    figure, x = new_figure(2.8), np.linspace(-2, 2, 100)
    for i, axes in enumerate(figure.subplots(1, 3, sharey=True)):
        path = parabola_path(rate := PARABOLA_RATES[i])
        axes.plot(x, x**2 / 2, color="0.75")
        axes.plot(path, path**2 / 2, ".-", color=f"C{i}", linewidth=1, label=f"SGD, η = {rate}")
        axes.plot(path[0], path[0] ** 2 / 2, "ko", fillstyle="none", label="start")
        axes.set(xlabel="x", ylabel="loss f(x)", ylim=(-0.1, 2.4))
        axes.legend(loc="upper center")
        axes.label_outer()
    save(figure, "gradient-descent-parabola")


def draw_valley() -> None:
    figure = new_figure(5.6)
    for i, axes in enumerate(figure.subplots(3, sharex=True)):
        rate = VALLEY_RATES[i]
        plot_valley(axes, valley_path(refopt.SGD(rate)), f"SGD, η = {rate}", f"C{i}", 3.6)
    save(figure, "gradient-descent-valley")


def draw() -> None:
    draw_parabola()
    draw_valley()
