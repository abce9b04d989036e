"""Prints equations and tables of values so that they fit the width of the terminal."""

import re
import textwrap
from collections.abc import Iterable

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from refopt.arrays import Array

Rows = dict[str, Array]

GAP = 3  # between two columns
NARROWEST_COLUMN = 24  # a vector is not wrapped to less than the room for two numbers


def print_equations(console: Console, equations: str) -> None:
    """Print them indented. If a line is too long, the remark at its end gets a line to itself."""
    for line in textwrap.indent(equations, "  ").splitlines():
        if len(line) > console.width:
            line = re.sub(r"(?<=\S)  +", "\n      ", line, count=1)
        for part in line.split("\n"):
            console.print(textwrap.fill(part, console.width, subsequent_indent=" " * 6))
    console.print()


def differing_labels(columns: dict[str, Rows]) -> list[str]:
    """The rows in which two columns hold different values, from the top."""
    return [
        label
        for label in _merged_labels(columns.values())
        if not _agree([rows[label] for rows in columns.values() if label in rows])
    ]


def print_table(
    console: Console, title: str, columns: dict[str, Rows], marked: Iterable[str] = ()
) -> None:
    """Print the columns side by side, with ≠ on the marked rows. Those that do not fit go below."""
    labels, marked = _merged_labels(columns.values()), set(marked)
    room = console.width - max(map(len, [title, *labels])) - (GAP + 1) * bool(marked)
    share = max(NARROWEST_COLUMN, room // len(columns) - GAP)
    cells: dict[str, dict[str, str]] = {name: {} for name in columns}
    for label in labels:
        values = {name: rows[label] for name, rows in columns.items() if label in rows}
        digits = 6 if len(columns) <= 2 else 4
        if label in marked:
            digits = _digits_to_tell(values.values(), digits)
        for name, value in values.items():
            # A vector can be wrapped, but a matrix with wrapped rows is hard to read.
            cells[name][label] = _text(value, digits, share if value.ndim < 2 else room - GAP)
    for names in _groups_that_fit(cells, room):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in (title, *names, *[""] * bool(marked)):
            table.add_column(heading, overflow="fold")
        for label in labels:
            row, is_marked = [cells[name].get(label, "") for name in names], label in marked
            if any(row):
                table.add_row(
                    label, *row, *["≠"] * is_marked, style="yellow" if is_marked else None
                )
        console.print()
        console.print(table)


def _groups_that_fit(cells: dict[str, dict[str, str]], room: int) -> list[list[str]]:
    groups: list[list[str]] = []
    left = 0
    for name, column in cells.items():
        width = GAP + max(map(len, "\n".join([name, *column.values()]).splitlines()))
        if width > left:
            groups.append([])
            left = room
        groups[-1].append(name)
        left -= width
    return groups


def _merged_labels(columns: Iterable[Rows]) -> list[str]:
    """Every label once, in an order that keeps that of each column as far as it can."""
    merged: list[str] = []
    for rows in columns:
        position = len(merged)
        for label in reversed(rows):
            if label in merged:
                position = min(position, merged.index(label))
            else:
                merged.insert(position, label)
    return merged


def _agree(values: list[Array]) -> bool:
    return all(
        value.shape == values[0].shape and np.allclose(values[0], value, 1e-12, 0, equal_nan=True)
        for value in values
    )


def _digits_to_tell(values: Iterable[Array], least: int) -> int:
    """The fewest digits with which these values do not all look alike."""
    values = list(values)
    telling = (n for n in range(least, 14) if len({_text(v, n, 80) for v in values}) > 1)
    return next(telling, least)


def _text(value: Array, digits: int, width: int) -> str:
    if value.ndim == 3 and len(value) == 1:  # the matrix rules see a matrix as a stack of one
        value = value[0]
    numbers = [f"{number + 0:.{digits}g}" for number in value.flat]
    aligned = max(map(len, numbers), default=0) if value.ndim > 1 else 0
    texts = np.array([number.rjust(aligned) for number in numbers]).reshape(value.shape)
    return np.array2string(texts, max_line_width=width, formatter={"all": str})
