"""Saves a figure whose lines grow step by step, as an image or as an animation."""

from pathlib import Path

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

COLOURS = ["#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
MOST_FRAMES = 61


def line_style(number: int) -> dict[str, object]:
    """The look of the line with this number. Once the colours run out, the lines are dashed."""
    laps, colour = divmod(number, len(COLOURS))
    dashes = ["-", "--", ":", "-."][laps % 4]
    return {"color": COLOURS[colour], "linestyle": dashes, "linewidth": 1.2, "markersize": 4}


def save(figure: Figure, growing: list[Line2D], path: Path) -> None:
    """Save the whole figure, or for a .gif, frames in which these lines gain point after point."""
    suffixes = sorted({"gif", *FigureCanvasBase.get_supported_filetypes()} - {"pgf"})
    if path.suffix[1:].lower() not in suffixes:
        raise ValueError(
            f"--plot cannot tell a format from the name {str(path)!r}. "
            f"End it in one of .{', .'.join(suffixes)}"
        )
    if path.suffix.lower() != ".gif":
        figure.savefig(path, dpi=110)
        return
    whole = [np.asarray(line.get_xydata()) for line in growing]

    def show(count: int) -> list[Line2D]:
        for line, points in zip(growing, whole, strict=True):
            line.set_data(*points[:count].T)
        return growing

    # The layout is settled once, so that the axes stand still and each frame is quick.
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    counts = np.unique(np.linspace(1, max(map(len, whole)), MOST_FRAMES).round().astype(int))
    FuncAnimation(figure, show, counts.tolist()).save(path, writer="pillow", fps=10, dpi=80)
