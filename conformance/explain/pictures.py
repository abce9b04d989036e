"""Saves a figure whose lines grow step by step, as an image or as an animation."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

COLOURS = ["#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
MOST_FRAMES = 61


def line_style(number: int) -> dict[str, Any]:
    """The look of the line with this number. Once the colours run out, the lines are dashed."""
    laps, colour = divmod(number, len(COLOURS))
    dashes = ["-", "--", ":", "-."][laps % 4]
    return {"color": COLOURS[colour], "linestyle": dashes, "linewidth": 1.2, "markersize": 4}


def save(figure: Figure, growing: list[Line2D], path: Path) -> None:
    """Save the whole figure, or for a .gif, frames in which these lines gain point after point."""
    suffixes = sorted({"gif", *FigureCanvasBase.get_supported_filetypes()} - {"pgf"})
    if path.suffix[1:].lower() not in suffixes:
        raise ValueError(
            f"--plot takes a file name that ends in .{', .'.join(suffixes)}, got {str(path)!r}. "
            "Rules and settings go before --plot"
        )
    if path.suffix.lower() == ".gif":
        first, *later = _frames(figure, growing)
        first.save(path, save_all=True, append_images=later, duration=100, loop=0)
    else:
        figure.savefig(path, dpi=110)


def _frames(figure: Figure, growing: list[Line2D]) -> Iterator[Image.Image]:
    """The rest of the figure is drawn once. FuncAnimation would draw it anew for every frame."""
    canvas, whole = FigureCanvasAgg(figure), [np.asarray(line.get_xydata()) for line in growing]
    for line in growing:
        line.set_animated(True)
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)
    for count in np.unique(np.linspace(1, max(map(len, whole)), MOST_FRAMES).round().astype(int)):
        canvas.restore_region(background)
        for line, points in zip(growing, whole, strict=True):
            line.set_data(*points[:count].T)
            figure.draw_artist(line)
        picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        yield picture.quantize(method=Image.Quantize.FASTOCTREE)
