"""Runs the contenders of one comparison in turn, and checks that they compute the same thing."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from refopt.arrays import Array

CHECKED_STEPS = 3


class Contender(NamedTuple):
    """One way to do the work.

    Attributes:
        step: Does it once, and waits until it is done.
        result: What the work has produced so far, such as how far a parameter has moved.
        tolerance: How far that may be from the first contender's, relative to its norm. None
            marks a contender that computes something else, on purpose.
        graph: The kernels and bytes of a step, if they can be counted.
    """

    step: Callable[[], object]
    result: Callable[[], Array]
    tolerance: float | None = 1e-3
    graph: Callable[[], tuple[int, int]] | None = None


class Comparison(NamedTuple):
    """Builders of contenders by name. The first is the one that the others are compared with."""

    suite: str
    name: str
    contenders: dict[str, Callable[[], Contender]]
    least_bytes: int | None = None


@dataclass
class Timing:
    """Times are in milliseconds. `peak_mb` is all of MLX's memory during a step."""

    median: float
    low: float
    high: float
    first: float
    peak_mb: float
    disagreement: float
    kernels: int | None
    bytes_moved: int | None


def measure(comparison: Comparison, seconds: float, rounds: int) -> dict[str, Timing]:
    """Each contender's timing. `low` and `high` are the quartiles.

    Every round builds the contenders anew, so that a slow spell of the machine hits them all.
    The first step is that of the last round, so it has the tracing and no kernel compiler.
    """
    times: dict[str, list[float]] = {name: [] for name in comparison.contenders}
    facts: dict[str, Any] = {}
    expected = None
    for turn, (name, build) in itertools.product(range(rounds), comparison.contenders.items()):
        gc.collect()
        mx.clear_cache()
        contender = build()
        first, *_ = (_timed(contender.step) for _ in range(CHECKED_STEPS))
        result = np.asarray(contender.result(), np.float64)
        expected = result if expected is None else expected
        disagreement = float(np.linalg.norm(result - expected) / np.linalg.norm(expected))
        if contender.tolerance is not None and not disagreement <= contender.tolerance:
            raise RuntimeError(f"{comparison.name}: {name} differs by {disagreement:.2g}")
        mx.reset_peak_memory()
        own: list[float] = []
        while len(own) < 4 or sum(own) < 1000 * seconds:
            own.append(_timed(contender.step))
        times[name] += own
        if turn == rounds - 1:
            peak = mx.get_peak_memory() / 1e6
            graph = contender.graph() if contender.graph else (None, None)
            facts[name] = first, peak, disagreement, *graph
        del contender
    quartiles = {name: statistics.quantiles(own, n=4) for name, own in times.items()}
    return {n: Timing(mid, low, high, *facts[n]) for n, (low, mid, high) in quartiles.items()}


def _timed(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return 1000 * (time.perf_counter() - start)
