"""Timings as Markdown tables and as a plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tabulate import tabulate

Row = dict[str, Any]


def details(row: Row) -> str:
    """Everything that was measured in one comparison."""
    ours, least = row["timings"]["ours"]["median"], row["least_bytes"]
    lines = [
        [
            name,
            t["median"],
            f"{t['low']:.3g} to {t['high']:.3g}",
            t["median"] / ours,
            t["first"],
            round(t["peak_mb"]) or None,
            t["kernels"],
            least and t["bytes_moved"] and t["bytes_moved"] / least,
        ]
        for name, t in row["timings"].items()
    ]
    headers = [
        row["name"],
        "ms",
        "quartiles",
        "× ours",
        "first ms",
        "MLX MB",
        "dispatches",
        "bytes / least",
    ]
    return tabulate(lines, headers, "github", floatfmt=["", ".4g", "", ".2f", ".0f", "", "", ".2f"])


def summary(rows: list[Row]) -> str:
    """For each suite, our median time and every other contender's as a multiple of it."""
    sections = []
    for suite in dict.fromkeys(row["suite"] for row in rows):
        lines = [
            {suite: row["name"], "ours, ms": f"{row['timings']['ours']['median']:.3g}"}
            | {name: f"{ratio:.2f}" for name, ratio in _ratios(row).items()}
            for row in rows
            if row["suite"] == suite
        ]
        sections.append(tabulate(lines, "keys", "github", disable_numparse=True))
    return "\n\n".join(sections)


def _ratios(row: Row) -> dict[str, float]:
    ours = row["timings"]["ours"]["median"]
    return {name: t["median"] / ours for name, t in row["timings"].items() if name != "ours"}


def plot(rows: list[Row], title: str, path: Path) -> None:
    """Every peer's time as a multiple of ours."""
    figure = Figure(figsize=(10, 1.8 + 0.19 * len(rows)), layout="constrained")
    axes, points = figure.subplots(), dict[str, list[tuple[float, int]]]()
    for i, row in enumerate(rows):
        for name, ratio in _ratios(row).items():
            if not name.startswith(("ours,", "the checksum")) and row["suite"] != "narrow":
                points.setdefault(name, []).append((ratio, i))
    for number, (name, dots) in enumerate(points.items()):
        axes.plot(*zip(*dots, strict=True), "os^Dv"[number % 5], label=name, markersize=5)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=8)
    axes.set(xscale="log", xlabel="peer's time / ours (right of the line, ours is faster)")
    axes.set(ylim=(len(rows), -1), title=title)
    axes.grid(color="0.9")
    if points:
        figure.legend(loc="outside lower center", ncols=4, fontsize=8)
    figure.savefig(path, dpi=100)
