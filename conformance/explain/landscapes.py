"""Pictures of trajectories: in a valley, on the sphere, in the disk and on the circle."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import refopt
from refopt.arrays import Array

Loss = Callable[[Array], Array]

COLOURS = ["#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#000000"]


def valley(p: Array) -> Array:
    """Ten times as steep across as along, and at an angle to both axes."""
    along, across = 0.96 * p[..., 0] + 0.28 * p[..., 1], 0.96 * p[..., 1] - 0.28 * p[..., 0]
    return (along**2 + 10 * across**2) / 2


def on_sphere(p: Array) -> Array:
    """A quadratic form, least at the centre of the picture."""
    return 3 * p[..., 1] ** 2 + 0.6 * p[..., 0] ** 2


def in_disk(p: Array) -> Array:
    """The hyperbolic distance to a point near the rim."""
    return refopt.PoincareBall().distance(p, np.array([0.55, 0.7]))


def on_circle(p: Array) -> Array:
    """The squared distance to i."""
    return p[..., 0] ** 2 + (p[..., 1] - 1) ** 2


def _scene(rule: refopt.Rule[Any]) -> tuple[str, Loss, list[float]]:
    manifold = getattr(rule, "manifold", refopt.Euclidean())
    if isinstance(rule, refopt.Twiddle):
        return "Toward i, on the unit circle", on_circle, [0.28, -0.96]
    if isinstance(manifold, refopt.Sphere):
        return "A quadratic form on the sphere, from above", on_sphere, [-0.72, 0.6, 0.1216**0.5]
    if isinstance(manifold, refopt.PoincareBall) and manifold.c == 1:
        return "Distance to a point in the Poincaré disk", in_disk, [-0.85, 0.25]
    if isinstance(manifold, refopt.Euclidean):
        return "A narrow valley", valley, [-2.5, 0.8]
    raise ValueError("--plot draws Euclidean space, the sphere, and the Poincaré disk with c=1")


def trajectory(rule: refopt.Rule[Any], loss: Loss, start: Array, steps: int) -> Array:
    """The points that the rule visits. Each is one row of a matrix, as Muon needs."""
    points, state, nudges = [start[None]], rule.init(start[None]), 1e-7 * np.eye(len(start))
    for _ in range(steps):
        gradient = (loss(points[-1] + nudges) - loss(points[-1] - nudges)) / 2e-7
        x, state = rule.step(points[-1], gradient[None], state)
        points.append(x)
    return np.concatenate(points)


def draw(
    rules: dict[str, refopt.Rule[Any]], path: Path, steps: int, start: Array | None = None
) -> None:
    """Save a picture of each rule's trajectory from one starting point."""
    title, loss, default = _scene(next(iter(rules.values())))
    start = np.array(default) if start is None else start
    if start.shape != (len(default),):
        raise ValueError(f"for this plot, --x is one point of {len(default)} numbers")
    figure = Figure(figsize=(6, 4.2) if loss is valley else (5.2, 5.2), layout="constrained")
    axes = figure.subplots()
    if loss is valley:
        reach = max(3, 1.2 * abs(start).max())
        x, y = np.meshgrid(
            np.linspace(-reach, reach, 200), np.linspace(-0.7 * reach, 0.7 * reach, 200)
        )
        axes.set(xlim=(x.min(), x.max()), ylim=(y.min(), y.max()))
    else:
        radius, angle = np.meshgrid(np.linspace(0, 0.995, 200), np.linspace(0, 2 * np.pi, 200))
        x, y = radius * np.cos(angle), radius * np.sin(angle)
        axes.plot(np.cos(angle[:, 0]), np.sin(angle[:, 0]), color="0.3", linewidth=1)
        axes.set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1))
    axes.contour(x, y, np.sqrt(loss(np.stack([x, y], axis=-1))), 14, colors="0.8", linewidths=0.8)
    for i, (name, rule) in enumerate(rules.items()):
        points = trajectory(rule, loss, start, steps)
        axes.plot(
            *points.T[:2],
            ".-",
            color=COLOURS[i % len(COLOURS)],
            label=name,
            linewidth=1,
            markersize=4,
        )
    axes.plot(*start[:2], "ks", markersize=5, label="start")
    axes.set(title=f"{title}: {steps} steps", aspect="equal", xlabel="x[0]", ylabel="x[1]")
    axes.legend(loc="best", fontsize="small")
    figure.savefig(path, dpi=110)
