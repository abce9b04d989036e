"""Pictures of trajectories: in a valley, on the sphere, in the disk and on the circle."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

import refopt
from conformance.explain.choices import Rules, described
from conformance.explain.pictures import line_style, save
from refopt.arrays import Array

Loss = Callable[[Array], Array]

POINT_IN_DISK = (0.55, 0.7)
FARTHEST_START = 10_000  # beyond it, finite differences give poor gradients
# As multiples of the first loss, which counts as at least 1:
DIVERGED = 100  # a run that ends above this has diverged
HOPELESS = 1e12  # a run is stopped here, well before its numbers overflow


def valley(p: Array) -> Array:
    """Ten times as steep across as along, and at an angle to both axes."""
    along, across = 0.96 * p[..., 0] + 0.28 * p[..., 1], 0.96 * p[..., 1] - 0.28 * p[..., 0]
    return (along**2 + 10 * across**2) / 2


def on_sphere(p: Array) -> Array:
    """A quadratic form, least at the centre of the picture."""
    return 3 * p[..., 1] ** 2 + 0.6 * p[..., 0] ** 2


def in_disk(p: Array) -> Array:
    """The hyperbolic distance to a point near the rim."""
    return refopt.PoincareBall().distance(p, np.array(POINT_IN_DISK))


def on_circle(p: Array) -> Array:
    """The squared distance to i."""
    return p[..., 0] ** 2 + (p[..., 1] - 1) ** 2


@dataclass(frozen=True)
class Scene:
    """A loss, where a run on it starts, and where it is least."""

    title: str
    loss: Loss
    start: tuple[float, ...]
    minimum: tuple[float, ...]


VALLEY = Scene("A narrow valley", valley, (-2.5, 0.8), (0, 0))
SPHERE = Scene("The sphere, from above", on_sphere, (-0.72, 0.6, 0.1216**0.5), (0, 0, 1))
DISK = Scene("The Poincaré disk", in_disk, (-0.85, 0.25), POINT_IN_DISK)
CIRCLE = Scene("The unit circle", on_circle, (0.28, -0.96), (0, 1))


def scene_of(rule: refopt.Rule[Any]) -> Scene:
    """The scene in the space on which this rule moves."""
    manifold = getattr(rule, "manifold", refopt.Euclidean())
    if isinstance(rule, refopt.Twiddle):
        return CIRCLE
    if isinstance(manifold, refopt.Sphere):
        return SPHERE
    if isinstance(manifold, refopt.PoincareBall) and manifold.c == 1:
        return DISK
    if isinstance(manifold, refopt.Euclidean):
        return VALLEY
    raise ValueError("--plot draws Euclidean space, the sphere, and the Poincaré disk with c=1")


def trajectory(rule: refopt.Rule[Any], loss: Loss, start: Array, steps: int) -> Array:
    """The points that the rule visits, until the steps are over or the loss is hopeless."""
    x, nudges = start[None], 1e-7 * np.eye(len(start))  # x is a matrix of one row, as Muon needs
    points, state, limit = [x], rule.init(x), HOPELESS * max(1, float(loss(start)))
    while len(points) <= steps and loss(x) <= limit:
        gradient = (loss(x + nudges) - loss(x - nudges)) / 2e-7
        x, state = rule.step(x, gradient[None], state)
        points.append(x)
    return np.concatenate(points)


def step_of_divergence(losses: Array) -> int | None:
    """The step from which the loss stays far above the first, if there is one."""
    last_low = int(np.flatnonzero(losses <= DIVERGED * max(1, losses[0]))[-1])  # never a NaN
    return last_low + 1 if last_low + 1 < len(losses) else None


def outcome(losses: Array) -> str:
    """How a run with these losses ended."""
    if step := step_of_divergence(losses):
        return f"diverged at step {step}"
    comparison = ", higher than at the start" if losses[-1] > losses[0] else ""
    return f"final loss {losses[-1]:.3g}{comparison}"


def draw(rules: Rules, path: Path, steps: int, start: Array | None = None) -> list[str]:
    """Save a picture of each rule's path and loss from one start. Returns the legend's lines."""
    scene = _common_scene(rules)
    start = np.array(scene.start) if start is None else start
    if start.shape != (len(scene.start),) or not (abs(start) <= FARTHEST_START).all():
        raise ValueError(
            f"for this plot, --x is one point of {len(scene.start)} numbers, "
            f"each within ±{FARTHEST_START}"
        )
    figure = Figure(figsize=(9.5, 4.7 + 0.22 * len(rules)), layout="constrained")
    landscape, progress = figure.subplots(1, 2, width_ratios=[3, 2] if scene is VALLEY else [1, 1])
    lines: list[Line2D] = []
    legend: list[str] = []
    for number, (name, rule) in enumerate(rules.items()):
        with np.errstate(all="ignore"):
            points = trajectory(rule, scene.loss, start, steps)
            losses = scene.loss(points)
        legend.append(f"{name}, {described(rule, spell_out_dialect=False)}: {outcome(losses)}")
        # What follows a divergence would only hide the other runs.
        drawn = slice(1 + (step_of_divergence(losses) or steps))
        lines += landscape.plot(*points[drawn].T[:2], marker=".", **line_style(number))
        lines += progress.plot(losses[drawn], label=fill(legend[-1], 110), **line_style(number))
    _draw_scene(landscape, scene, start)
    progress.set(title="The loss", xlabel="step", ylabel="loss", xlim=(0, steps))
    progress.set_yscale("log" if scene.loss(start) > 0 else "linear")
    progress.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    progress.grid(color="0.9")
    figure.legend(handles=progress.get_lines(), loc="outside lower center", frameon=False)
    figure.legend(*landscape.get_legend_handles_labels(), loc="outside upper left", ncols=2)
    save(figure, lines, path)
    return legend


def _common_scene(rules: Rules) -> Scene:
    scenes = {name: scene_of(rule) for name, rule in rules.items()}
    if len(set(scenes.values())) > 1:
        spaces = "; ".join(f"{name}: {scene.title.lower()}" for name, scene in scenes.items())
        raise ValueError(f"one plot cannot show rules that move in different spaces ({spaces})")
    return next(iter(scenes.values()))


def _draw_scene(axes: Axes, scene: Scene, start: Array) -> None:
    if scene is VALLEY:
        reach = max(3, 1.2 * abs(start[0]), 1.7 * abs(start[1]))
        x, y = np.meshgrid(np.linspace(-reach, reach, 200), np.linspace(-reach, reach, 200) * 0.7)
        axes.set(xlim=(x.min(), x.max()), ylim=(y.min(), y.max()))
    else:
        radius, angle = np.meshgrid(np.linspace(0, 0.995, 200), np.linspace(0, 2 * np.pi, 200))
        x, y = radius * np.cos(angle), radius * np.sin(angle)
        axes.plot(np.cos(angle[:, 0]), np.sin(angle[:, 0]), color="0.3", linewidth=1, zorder=1)
        axes.set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1))
    heights = np.sqrt(scene.loss(np.stack([x, y], axis=-1)))
    axes.contour(x, y, heights, 14, colors="0.8", linewidths=0.8, zorder=0)
    axes.plot(*start[:2], "ks", markersize=5, label="start")
    axes.plot(*scene.minimum[:2], "k*", markersize=12, markerfacecolor="gold", label="minimum")
    axes.set(title=scene.title, aspect="equal", xlabel="x[0]", ylabel="x[1]")
