"""Works rotary position encoding on one vector, with the real `RotaryEncoding`."""

import inspect
from typing import Any

import numpy as np
from rich.console import Console

import refopt
import refopt.rotary
from conformance.explain.choices import assigned
from conformance.explain.tables import print_equations, print_table
from refopt.arrays import Array

SETTINGS = ("dims", "base", "pairing", "attention_factor", "angles", "side")
EQUATIONS = """\
Pair i of x is two of its channels, called first and second. At position p:

theta[i] = base^(−2i / dims)
angle = p · theta[i]
first  ← first · cos(angle) − second · sin(angle)
second ← second · cos(angle) + first · sin(angle)"""
COMPARED_POSITIONS = 4


def chosen_encoding(
    assignments: list[str], x: Array | None
) -> tuple[refopt.RotaryEncoding, Array, str]:
    """The encoding that the settings ask for, the vector to turn, and the settings as text."""
    if x is not None and x.ndim != 1:
        raise ValueError("for rope, --x is one vector, such as 1,0,1,0")
    # With the usual base of 10000, the second pair would hardly move in a few positions.
    settings: dict[str, Any] = {"dims": 4 if x is None else x.size, "base": 100}
    settings |= {"pairing": "adjacent"} | dict(assigned(a, "rope", SETTINGS) for a in assignments)
    rope = refopt.RotaryEncoding(**settings)
    if x is None:
        x = np.zeros(rope.dims)
        x[rope.channels()[0]] = 1
    if x.size < rope.dims:
        raise ValueError(f"dims={rope.dims} needs at least as many numbers in --x, got {x.size}")
    return rope, x, ", ".join(f"{name}={value}" for name, value in settings.items())


def turned(rope: refopt.RotaryEncoding, x: Array, count: int) -> Array:
    """A row for each of the first `count` positions, which holds x as it is turned there."""
    return rope(np.tile(x, (count, 1)))


def pairs_of(rope: refopt.RotaryEncoding, rows: Array) -> Array:
    """The channels that turn, with the axes (pair, row, first or second)."""
    turning = rows[:, -rope.dims :] if rope.side == "last" else rows[:, : rope.dims]
    return np.stack([turning[:, channels].T for channels in rope.channels()], axis=-1)


def print_rope(
    console: Console, rope: refopt.RotaryEncoding, x: Array, settings: str, count: int
) -> None:
    """Print the idea, the turn at each position, and the dot products between positions."""
    console.print("Rotary position encoding", style="bold")
    for paragraph in (inspect.getdoc(refopt.rotary) or "").split("\n\n"):
        console.print(" ".join(paragraph.split()), end="\n\n")
    print_equations(console, EQUATIONS)
    console.print(f"rope: {settings}")
    for p, new_x in enumerate(turned(rope, x, count)):
        cos, sin = rope.turns_at(np.array([p]))[0, rope.channels()[0]].T
        rows = {"x": x, "theta": rope.theta, "angle": p * rope.theta}
        rows |= {"cos(angle)": cos, "sin(angle)": sin, "new x": new_x}
        print_table(console, f"p = {p}", {"rope": rows})
    console.print(
        "\nBelow, x is both the query and the key. Their dot product is the same along each "
        "diagonal, where their positions are equally far apart."
    )
    vectors = turned(rope, x, COMPARED_POSITIONS)
    scores = {
        f"key at {k}": {f"query at {q}": np.asarray(query @ key) for q, query in enumerate(vectors)}
        for k, key in enumerate(vectors)
    }
    print_table(console, "dot", scores)
