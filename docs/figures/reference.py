"""The pictures of the reference pages."""

from typing import Any

import mlx.core as mx
import numpy as np

import mlx_backend
import refopt
from docs.figures.saving import new_figure, save
from refopt.arrays import Array
from refopt.rotary.encoding import Angles

# The valley's floor runs along the first row, and its walls rise along the second.
DIRECTIONS = np.array([[0.8, 0.6], [-0.6, 0.8]])
CURVATURES = np.array([1.0, 30.0])
IN_THE_VALLEY: dict[str, refopt.Rule[Any]] = {
    "Adam": refopt.Adam(0.1, (0.9, 0.99)),
    "Shampoo": refopt.Shampoo(0.1, precondition_frequency=2),
    "SOAP": refopt.SOAP(0.1, (0.9, 0.99), weight_decay=0.0, precondition_frequency=2),
}

POSITIONS = [4**power for power in range(1, 13)]


def valley(points: Array) -> Array:
    """The loss at each point."""
    return (points @ DIRECTIONS.T) ** 2 @ CURVATURES / 2


def path(rule: refopt.Rule[Any], steps: int = 60) -> Array:
    """The points that the rule visits in the valley. The parameter is a matrix of one row."""
    points = [np.array([[-2.5, -0.8]])]
    state = rule.init(points[0])
    for _ in range(steps):
        gradient = (points[-1] @ DIRECTIONS.T * CURVATURES) @ DIRECTIONS
        x, state = rule.step(points[-1], gradient, state)
        points.append(x)
    return np.concatenate(points)


def rotary_errors(angles: Angles) -> Array:
    """The backend's largest error against the reference, at each of the positions."""
    x, exact = np.ones((8, 128)), refopt.RotaryEncoding(128, pairing="halves")
    rope = mlx_backend.RotaryEncoding(128, pairing="halves", angles=angles)
    return np.array([abs(np.array(rope(mx.array(x), p)) - exact(x, p)).max() for p in POSITIONS])


def draw_preconditioners() -> None:
    figure = new_figure(4.2)
    axes = figure.subplots()
    x, y = np.meshgrid(np.linspace(-3, 1.5, 200), np.linspace(-2, 0.7, 200))
    axes.contour(x, y, np.sqrt(valley(np.stack([x, y], axis=-1))), 14, colors="0.85")
    for name, rule in IN_THE_VALLEY.items():
        axes.plot(*path(rule).T, ".-", label=f"{name}, lr {rule.learning_rate}")
    axes.plot(0, 0, "k*", markersize=12, label="the minimum")
    axes.set(xlabel="first element of x", ylabel="second element of x", aspect="equal")
    axes.legend(loc="lower right")
    save(figure, "reference-preconditioners")


def draw_angles() -> None:
    figure = new_figure()
    axes = figure.subplots()
    axes.loglog(POSITIONS, rotary_errors("float32"), "o-", label='angles="float32"')
    axes.loglog(POSITIONS, rotary_errors("exact"), "o-", label='angles="exact"')
    axes.set(xlabel="position", ylabel="largest error of a float32 result")
    axes.legend()
    save(figure, "reference-angles")


def draw() -> None:
    draw_preconditioners()
    draw_angles()
