"""A picture of how each pair of channels turns as the position grows."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

import refopt
from conformance.explain.pictures import line_style, save
from conformance.explain.rope import pairs_of, turned
from refopt.arrays import Array

MOST_PAIRS = 4


def draw_rope(rope: refopt.RotaryEncoding, x: Array, settings: str, count: int, path: Path) -> None:
    """Save a panel for each pair. Of many pairs, it shows a few from the fastest to the slowest."""
    pairs = pairs_of(rope, turned(rope, x, count))
    last = len(pairs) - 1
    shown = sorted({round(last * i / (MOST_PAIRS - 1)) for i in range(MOST_PAIRS)})
    figure = Figure(figsize=(max(6, 3.2 * len(shown)), 4), layout="constrained")
    figure.suptitle(f"Rotary encoding at the positions 0 to {count - 1}\n{settings}")
    reach = 1.25 * ((pairs**2).sum(-1).max() ** 0.5 or 1)
    lines: list[Line2D] = []
    panels = figure.subplots(1, len(shown), squeeze=False)[0]
    for number, (i, axes) in enumerate(zip(shown, panels, strict=True)):
        lines += axes.plot(*pairs[i].T, marker="o", **line_style(number))
        axes.plot(*pairs[i, 0], "ks", markersize=6, label="position 0")
        axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
        axes.set(title=f"pair {i}, theta={rope.theta[i]:.3g}", xlabel="first", ylabel="second")
        axes.grid(color="0.9")
    panels[0].legend(loc="center", fontsize="small")
    save(figure, lines, path)
