"""The pictures of the lesson on manifolds."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle

import refopt
from docs.figures.saving import new_figure, save
from refopt.arrays import Array

SPHERE, BALL = refopt.Sphere(), refopt.PoincareBall()
PULL = np.array([3.0, 1.0])  # the loss on the circle is −PULL · x
BEST = SPHERE.project(PULL)
DISK_START, DISK_TARGET = np.array([-0.7, 0.5]), np.array([0.7, 0.5])


def path_of(
    rule: refopt.Rule[Any],
    start: Array,
    gradient: Callable[[Array], Array],
    steps: int,
    after_step: Callable[[Array], Array] = np.asarray,
) -> Array:
    """The start, and the point after each step."""
    path, state = [start], rule.init(start)
    for _ in range(steps):
        x, state = rule.step(path[-1], gradient(path[-1]), state)
        path.append(after_step(x))
    return np.array(path)


def circle_paths() -> dict[str, Array]:
    """Three ways to look for the best unit vector."""
    problem = np.array([0.0, 1.0]), lambda x: -PULL, 120
    adam, riemannian = refopt.Adam(0.05), refopt.RiemannianAdam(0.05, manifold=SPHERE)
    return {
        "Adam, lr 0.05": path_of(adam, *problem),
        "Adam, lr 0.05, then normalized": path_of(adam, *problem, after_step=SPHERE.project),
        "RiemannianAdam, lr 0.05": path_of(riemannian, *problem),
    }


def degrees(points: Array) -> Array:
    """The angle of each point from the first axis."""
    return np.degrees(np.arctan2(points[..., 1], points[..., 0]))


def one_step() -> dict[str, Array]:
    """The vectors of a step on the circle, by their symbols in the lesson."""
    x, g = np.array([0.0, 1.0]), np.array([-0.75, 0.5])
    r = SPHERE.riemannian_gradient(x, g)
    y = SPHERE.retract(x, -r)
    return {"x": x, "g": g, "r": r, "u": -r, "y": y, "carried": SPHERE.transport(x, y, r)}


def unit_marks() -> Array:
    """Points along a radius of the disk, each at a distance of 1 from the one before."""
    return BALL.exp(np.zeros(2), np.arange(6)[:, None] * np.array([0.0, -0.5]))


def geodesic() -> Array:
    """The shortest path from the start to the target."""
    return BALL.exp(DISK_START, np.linspace(0, 1, 60)[:, None] * BALL.log(DISK_START, DISK_TARGET))


def disk_path() -> Array:
    """Riemannian Adam's way to the target. The loss is half the squared distance from it."""

    def gradient(x: Array) -> Array:
        return -((2 / (1 - x @ x)) ** 2) * BALL.log(x, DISK_TARGET)

    return path_of(refopt.RiemannianAdam(0.1, manifold=BALL), DISK_START, gradient, 150)


def _draw_circle(axes: Axes) -> None:
    axes.add_patch(Circle((0, 0), 1, fill=False, color="0.6"))
    axes.set_aspect("equal")


def _draw_arrow(axes: Axes, start: Array, vector: Array, label: str, color: str) -> None:
    style = {"arrowstyle": "-|>", "color": color, "lw": 2, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", tuple(start + vector), tuple(start), arrowprops=style)
    x, y = start + vector
    axes.text(x, y + 0.07, label, color=color, ha="center")


def draw_constraint() -> None:
    figure = new_figure()
    lengths, angles = figure.subplots(1, 2)
    for (label, path), style in zip(circle_paths().items(), ("-", "-", "--"), strict=True):
        lengths.plot(np.linalg.norm(path, axis=1), style, label=label)
        angles.plot(degrees(path), style)
    angles.axhline(float(degrees(BEST)), color="black", ls=":", label="the minimum on the circle")
    lengths.set(xlabel="step", ylabel="length of x", ylim=(0, None))
    angles.set(xlabel="step", ylabel="angle of x in degrees")
    figure.legend(loc="outside upper center", ncols=2)
    save(figure, "manifolds-constraint")


def draw_step() -> None:
    figure = new_figure(2.3)
    panels, at = figure.subplots(1, 3), one_step()
    x, y = at["x"], at["y"]
    titles = "1. Riemannian gradient", "2. Retraction", "3. Transport"
    for axes, title in zip(panels, titles, strict=True):
        _draw_circle(axes)
        axes.axhline(1, color="0.6", ls="--", lw=1)
        axes.set(title=title, xlim=(-1.05, 1.05), ylim=(-0.05, 1.75), xticks=[], yticks=[])
        axes.plot(*x, "ko")
        axes.text(-0.05, 0.8, "x")
    for axes in panels[1:]:
        axes.plot(*y, "ko")
        axes.text(0.7, 0.78, "y")
    _draw_arrow(panels[0], x, at["g"], "g", "C3")
    _draw_arrow(panels[0], x, at["r"], "r   ", "C0")
    panels[0].plot(*np.stack([x + at["g"], x + at["r"]], axis=1), "k:", lw=1)
    panels[0].text(0.2, 1.06, "tangent", color="0.4")
    _draw_arrow(panels[1], x, at["u"], "u", "C1")
    panels[1].plot(*np.stack([np.zeros(2), x + at["u"]], axis=1), "k:", lw=1)
    _draw_arrow(panels[2], x, at["r"], "m", "C0")
    _draw_arrow(panels[2], y, at["carried"], "m at y", "C2")
    save(figure, "manifolds-step")


def draw_disk() -> None:
    figure = new_figure(3.6)
    axes = figure.subplots()
    _draw_circle(axes)
    axes.plot(*geodesic().T, color="0.75", lw=6, label="the shortest path")
    axes.plot(*disk_path().T, ".-", color="C2", lw=1, label="RiemannianAdam, lr 0.1")
    axes.plot(*DISK_START, "ko", label="the start")
    axes.plot(*DISK_TARGET, "k*", ms=12, label="the minimum")
    axes.plot(*unit_marks().T, "_", color="C3", ms=14, label="marks at distances 0, 1, …, 5")
    axes.set(xlabel="first coordinate", ylabel="second coordinate")
    axes.set_anchor("E")
    figure.legend(loc="outside right center")
    save(figure, "manifolds-disk")


def draw() -> None:
    draw_constraint()
    draw_step()
    draw_disk()
