"""Counts the kernels of a step of `mlx.optimizers`, after fusion, and the bytes that they move.

The fused graph has no shapes, so sizes are carried along its edges from the inputs. That is exact
for elementwise work. A temporary counts as 4 bytes per element, an array's slices as equal,
and a lone slice as one element.
"""

import graphlib
import io
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_backend.kernels.counting import VIEWS
from refopt.trees import flatten

REDUCTIONS = {"Sum", "Max", "Min", "And", "Or"}


def kernels_and_bytes(update: Callable[[], object], state: Any, gradients: Any) -> tuple[int, int]:
    """For one more call of `update`, which changes the arrays in `state`."""
    inputs = list(flatten([state, gradients]).values())
    update()
    outputs = list(flatten(state).values())
    # A graph can name only so many arrays, but it lists the inputs of one node in order.
    text = io.StringIO()
    mx.export_to_dot(text, everything=mx.depends(mx.zeros(1), inputs + outputs))
    mx.eval(state)
    labels = dict(re.findall(r'(\d+) \[label ="(\w+)', text.getvalue()))
    reads, writes, needs = defaultdict(list), defaultdict(list), defaultdict(list)
    for array, node in re.findall(r'"(\w+)" -> (\d+)', text.getvalue()):
        reads[node].append(array)
        needs[node].append(array)
    for node, array in re.findall(r'(\d+) -> "(\w+)"', text.getvalue()):
        writes[node].append(array)
        needs[array].append(node)
    names = reads[needs["everything"][0]][1:]
    known = {n: (float(a.size), a.itemsize) for n, a in zip(names, inputs + outputs, strict=True)}
    sliced = Counter(reads[node][0] for node, label in labels.items() if label == "Slice")
    kernels, moved = 0, 0.0
    for node in graphlib.TopologicalSorter(needs).static_order():
        if (label := labels.get(node)) is None:
            continue
        sizes = [known.get(array, (1.0, 4)) for array in reads[node]] or [(1.0, 4)]
        elements = sum(n for n, _ in sizes) if label == "Concatenate" else max(sizes)[0]
        if label == "Slice":
            parts = sliced[reads[node][0]]
            elements = elements / parts if parts > 1 else 1
        elements /= (
            len(writes[node]) if label == "Split" else elements if label in REDUCTIONS else 1
        )
        width = sizes[0][1] if label in VIEWS or label == "Concatenate" else 4
        written = [known.setdefault(array, (elements, width)) for array in writes[node]]
        if label not in VIEWS:
            # A concatenation is one copy for each input.
            kernels += len(sizes) if label == "Concatenate" else 1
            moved += sum(n * size for n, size in sizes + written)
    return kernels, round(moved)
