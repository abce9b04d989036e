"""Reads a hierarchy from a file of child and parent, or from WordNet's `data.noun`."""

import csv
import graphlib
import io
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import numpy as np

from refopt.arrays import Array

MAX_PAIRS = 20_000_000
HEADERS = [("child", "parent"), ("hyponym", "hypernym")]

Edges = list[tuple[str, str]]
Rows = list[tuple[int, list[str]]]  # each with its line number


class Hierarchy(NamedTuple):
    """`edges` has the rows (child, parent), and `pairs` the sorted rows (node, ancestor)."""

    names: list[str]
    edges: Array
    pairs: Array


def read_edges(path: Path) -> Edges:
    """The rows of a two-column file. Above a header of child and parent, anything is a title."""
    text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None:
        raise ValueError("it is not text")
    readings = [_rows(str(text), separator) for separator in "\t;,| "]
    rows = next((found for found in map(_below_header, readings) if found is not None), None)
    if rows is None:
        rows = max(
            ([(line, [*filter(None, cells)]) for line, cells in r] for r in readings),
            key=_count_of_pairs,
        )
        others = {name for _, cells in rows[1:] for name in cells}
        if others and len(rows[0][1]) == 2 and others.isdisjoint(rows[0][1]):
            raise ValueError(
                f"line {rows[0][0]} shares no name with the rest. If it is a header, write "
                "child and parent there; if not, add that header above it"
            )
    for line, cells in rows:
        if len(cells) != 2 or not all(cells):
            raise ValueError(f"line {line} is not a child and a parent: {cells!r:.80}")
    return [(child, parent) for _, (child, parent) in rows]


def _rows(text: str, separator: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    rows = []
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not cells[0].startswith("# "):
            rows.append((reader.line_num, cells))
    return rows


def _below_header(rows: Rows) -> Rows | None:
    """The columns that a header names, if there is one."""
    for position, (_, header) in enumerate(rows):
        titles = [cell.lower() for cell in header]
        for names in HEADERS:
            if set(names) <= set(titles):
                columns = [titles.index(name) for name in names]
                body = [(line, cells) for line, cells in rows[position + 1 :] if cells != header]
                return [
                    (line, [cells[i] for i in columns if i < len(cells)]) for line, cells in body
                ]
    return None


def _count_of_pairs(rows: Rows) -> int:
    return sum(len(cells) == 2 for _, cells in rows)


def read_wordnet(path: Path) -> Edges:
    """Each noun synset with its hypernyms and instance hypernyms. Names are word.offset."""
    names, links = {}, []
    for line in path.read_text(encoding="utf-8").splitlines():
        if line[:1].isdigit():
            fields = line.partition(" | ")[0].split()
            names[fields[0]] = f"{fields[4]}.{fields[0]}"
            pointers = fields[5 + 2 * int(fields[3], 16) :]
            kinds_and_targets = zip(pointers[::4], pointers[1::4], strict=True)
            links += [(fields[0], to) for kind, to in kinds_and_targets if kind in ("@", "@i")]
    return [(names[child], names[parent]) for child, parent in links]


def closure(edges: Edges) -> Hierarchy:
    """The hierarchy with every ancestor of every node."""
    if not edges:
        raise ValueError("it has no rows")
    names = sorted({name for edge in edges for name in edge})
    number = {name: i for i, name in enumerate(names)}
    parents = defaultdict(set)
    for child, parent in edges:
        parents[number[child]].add(number[parent])
    ancestors: dict[int, set[int]] = {}
    total = 0
    try:
        for node in graphlib.TopologicalSorter(parents).static_order():
            ancestors[node] = parents[node].union(*(ancestors[parent] for parent in parents[node]))
            if (total := total + len(ancestors[node])) > MAX_PAIRS:
                raise ValueError(f"it has more than {MAX_PAIRS:,} pairs of node and ancestor")
    except graphlib.CycleError as error:
        raise ValueError(f"{names[error.args[1][0]]!r} is its own ancestor") from None
    pairs = [(node, ancestor) for node in sorted(ancestors) for ancestor in sorted(ancestors[node])]
    return Hierarchy(
        names, np.array([(number[c], number[p]) for c, p in edges]), np.array(pairs, np.int32)
    )


def subtree(edges: Edges, root: str) -> Edges:
    """The edges among a node and its descendants."""
    names, _, pairs = closure(edges)
    if root not in names:
        raise ValueError(f"it has no node {root!r}")
    kept = {root, *(names[node] for node in pairs[pairs[:, 1] == names.index(root), 0])}
    return [edge for edge in edges if kept.issuperset(edge)]


def read(path: Path, root: str | None = None) -> Hierarchy:
    """The hierarchy in either kind of file, or its part below `root`."""
    try:
        edges = read_wordnet(path) if path.name == "data.noun" else read_edges(path)
        return closure(subtree(edges, root) if root else edges)
    except (ValueError, LookupError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
