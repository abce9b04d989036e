"""Where the pictures go, and how large they are."""

from pathlib import Path

from matplotlib.figure import Figure

PICTURES = Path(__file__).parent.parent / "pictures"


def new_figure(height: float = 3.4) -> Figure:
    """A figure as wide as a page. The height is in inches."""
    return Figure(figsize=(7.2, height), layout="constrained")


def save(figure: Figure, name: str) -> None:
    """Write docs/pictures/NAME.png."""
    figure.savefig(PICTURES / f"{name}.png", dpi=100)
