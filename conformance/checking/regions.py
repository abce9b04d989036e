"""Finds the part of a tensor in which the wrong elements lie: a tail, a tile, a lane."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conformance.checking.tensors import Tensor
from refopt.arrays import Array

BLOCKS = [2**power for power in range(1, 21)]
TILES = BLOCKS[1:9]
# Wrong elements scattered at random must be this unlikely to fall within the region.
CHANCE = 1e-4
# Neighbours go wrong together, so a tensor counts as at most so many independent elements.
INDEPENDENT = 16
PROPOSERS = 6  # tensors from whose wrong elements regions are drawn up


@dataclass(frozen=True)
class Region:
    """A set of elements that is defined for any tensor.

    Attributes:
        holds: Whether it has the elements at these flat indices.
        count: How many elements it has.
        family: What it shares with the same region for blocks or tiles of another `size`.
        density: The least share of it that must be wrong, on average.
    """

    text: str
    holds: Callable[[Tensor, Array], Array]
    count: Callable[[Tensor], int]
    family: str = ""
    size: int = 0
    density: float = 0.3

    def covers(self, tensor: Tensor) -> bool:
        return bool(self.holds(tensor, tensor.sample).all())


def best_region(wrong: Sequence[Tensor], right: Sequence[Tensor] = ()) -> Region | None:
    """The region that most narrowly holds the wrong elements of the most tensors, if any does."""
    partly = sorted((t for t in wrong if len(t.wrong) < t.size), key=lambda t: t.size)
    if not partly:
        return None
    proposers = partly[:: math.ceil(len(partly) / PROPOSERS)]
    regions = [*_fixed_regions(), *_drawn_regions(partly)]
    regions += [region for tensor in proposers for region in _drawn_regions([tensor])]
    scores = {region: _evidence(region, wrong) for region in {r.text: r for r in regions}.values()}
    top = max(scores.values())
    if top < -math.log(CHANCE):
        return None
    # Of those that fit alike, the one that the right tensors contradict least, and the plainest.
    close = [region for region, score in scores.items() if score >= 0.97 * top]
    against = {region: sum(region.count(tensor) > 0 for tensor in right) for region in close}
    best = min(close, key=against.__getitem__)
    sizes = [own.size for own in close if own.family == best.family and scores[own] == scores[best]]
    if best.family and max(sizes) > best.size:
        return replace(best, text=f"{best.text} (sizes up to {max(sizes):,} fit as well)")
    return best


def _evidence(region: Region, wrong: Sequence[Tensor]) -> float:
    """Minus the logarithm of the chance that so many wrong elements lie in the region by luck."""
    missed = set()
    for tensor in wrong:
        if tensor.result not in missed and not region.covers(tensor):
            missed.add(tensor.result)
    counts = {tensor: region.count(tensor) for tensor in wrong if tensor.result not in missed}
    if (
        not counts
        or np.mean([len(t.wrong) / count for t, count in counts.items()]) < region.density
    ):
        return 0
    return sum(min(len(t.wrong), INDEPENDENT) * math.log(t.size / n) for t, n in counts.items())


def _span(text: str, ends: Callable[[int], tuple[int, int]], axis: str = "elements") -> Region:
    """A run of elements, rows or columns. `ends` gives its start and stop from their number."""

    def layout(tensor: Tensor) -> tuple[int, int]:
        """How many there are along the axis, and how many elements apart they lie."""
        width = tensor.shape[-1] if tensor.shape else 1
        rows = tensor.shape[-2] if len(tensor.shape) > 1 else 1
        return {"elements": (tensor.size, 1), "rows": (rows, width), "columns": (width, 1)}[axis]

    def holds(tensor: Tensor, flat: Array) -> Array:
        length, stride = layout(tensor)
        (start, stop), place = ends(length), flat // stride % length
        return (start <= place) & (place < stop)

    def count(tensor: Tensor) -> int:
        length = layout(tensor)[0]
        start, stop = ends(length)
        return max(min(stop, length) - max(start, 0), 0) * (tensor.size // length)

    return Region(text, holds, count)


def _tail(block: int, axis: str = "elements") -> Region:
    unit = "block" if axis == "elements" else "tile"
    text = f"the tail of {axis} after the last whole {unit} of {block:,}"
    return _span(text, lambda n: (n // block * block, n), axis)


def _whole_blocks(block: int) -> Region:
    text = f"the whole blocks of {block:,} elements, but not the tail after them"
    return _span(text, lambda n: (0, n // block * block))


def _last_block(block: int, axis: str = "elements") -> Region:
    text = f"the last block of {block:,} {axis}, whether it is whole or not"
    return _span(text, lambda n: ((n - 1) // block * block, n), axis)


def _tile_edges(tile: int) -> Iterator[Region]:
    rows, columns = _tail(tile, "rows"), _tail(tile, "columns")

    def corner(tensor: Tensor) -> int:
        return rows.count(tensor) * columns.count(tensor) // tensor.size

    yield from (rows, columns, _last_block(tile, "rows"), _last_block(tile, "columns"))
    yield Region(
        f"the partial tiles of {tile} × {tile} along the last rows and the last columns",
        lambda tensor, flat: rows.holds(tensor, flat) | columns.holds(tensor, flat),
        lambda tensor: rows.count(tensor) + columns.count(tensor) - corner(tensor),
    )
    yield Region(
        f"the partial tile of {tile} × {tile} in the last corner",
        lambda tensor, flat: rows.holds(tensor, flat) & columns.holds(tensor, flat),
        corner,
    )


def _fixed_regions() -> Iterator[Region]:
    yield _span("the last element", lambda n: (n - 1, n))
    yield _span("the first element", lambda n: (0, 1))
    sized = [(own(size), size) for own in (_tail, _whole_blocks, _last_block) for size in BLOCKS]
    sized += [(region, size) for size in TILES for region in _tile_edges(size)]
    for region, size in sized:
        yield replace(region, family=region.text.replace(f"{size:,}", ""), size=size)


def _drawn_regions(tensors: Sequence[Tensor]) -> Iterator[Region]:
    """Regions whose bounds are those of these tensors' wrong elements."""
    yield from _bounds("elements", [(t.sample, t.size) for t in tensors])
    yield from _periodic_regions(tensors)
    if all(len(tensor.shape) > 1 for tensor in tensors):
        rows = [(t.sample // t.shape[-1] % t.shape[-2], t.shape[-2]) for t in tensors]
        columns = [(t.sample % t.shape[-1], t.shape[-1]) for t in tensors]
        spans = [list(_bounds("rows", rows)), list(_bounds("columns", columns))]
        yield from (*spans[0], *spans[1], _tile(spans[0][-1], spans[1][-1]))
    yield from _gradient_regions(tensors)


def _bounds(axis: str, places: list[tuple[Array, int]]) -> Iterator[Region]:
    first = min(int(own.min()) for own, _ in places)
    stop = max(int(own.max()) for own, _ in places) + 1
    back = max(length - int(own.min()) for own, length in places)
    yield _span(f"the {axis} from index {first:,} on", lambda n: (first, n), axis)
    yield _span(f"the first {stop:,} {axis}", lambda n: (0, stop), axis)
    yield _span(f"the last {back:,} {axis}", lambda n: (n - back, n), axis)
    yield _span(f"{axis} {first:,} to {stop - 1:,}", lambda n: (first, stop), axis)


def _tile(rows: Region, columns: Region) -> Region:
    return Region(
        f"the tile of {rows.text} and {columns.text}",
        lambda tensor, flat: rows.holds(tensor, flat) & columns.holds(tensor, flat),
        lambda tensor: rows.count(tensor) * columns.count(tensor) // tensor.size,
    )


def _periodic_regions(tensors: Sequence[Tensor]) -> Iterator[Region]:
    longest = max(tensors, key=lambda tensor: tensor.size)
    gaps = np.diff([start for start, _ in runs(longest.wrong, 64)]).tolist()
    usual = [gap for gap, times in Counter(gaps).most_common(1) if times > 1]
    flat = np.concatenate([tensor.sample for tensor in tensors])
    for period in [*(block for block in BLOCKS if block < longest.size), *usual]:
        places, skipped = flat % period, period * int(flat.min() >= period)
        yield _lanes(period, int(places.min()), int(places.max()) + 1, skipped)


def _lanes(period: int, start: int, stop: int, skipped: int) -> Region:
    """The places from start to stop in each block, except among the first `skipped` elements."""
    if stop - start == 1:
        which = {0: "the first element", period - 1: "the last element"}.get(start)
    else:
        end = "first" if start == 0 else "last" if stop == period else None
        which = end and f"the {end} {stop - start:,} elements"
    which = which or f"element {start:,}" + f" to element {stop - 1:,}" * (stop - start > 1)

    def below(n: int) -> int:
        return n // period * (stop - start) + min(max(n % period - start, 0), stop - start)

    return Region(
        f"{which} of each block of {period:,}" + " after the first" * bool(skipped),
        lambda _, flat: (start <= flat % period) & (flat % period < stop) & (flat >= skipped),
        lambda tensor: max(below(tensor.size) - below(skipped), 0),
    )


def _gradient_regions(tensors: Sequence[Tensor]) -> Iterator[Region]:
    """Faults that follow the data: an underflow, an overflow, a division of zero by zero."""
    sizes = [t.gradient_sizes[:, t.sample] for t in tensors if t.gradient_sizes is not None]
    if not sizes:
        return
    low = max(own.min(axis=0).max() for own in sizes)
    high = min(own.max(axis=0).min() for own in sizes)
    small = "is zero" if low == 0 else f"is {low:.2g} or less in magnitude"
    yield _by_gradient(small, lambda g: g <= low)
    yield _by_gradient(f"is {high:.2g} or more in magnitude", lambda g: g >= high)


def _by_gradient(text: str, test: Callable[[Array], Array]) -> Region:
    def holds(tensor: Tensor, flat: Array) -> Array:
        sizes = tensor.gradient_sizes
        return np.array(False) if sizes is None else np.asarray(test(sizes[:, flat]).any(0))

    def count(tensor: Tensor) -> int:
        sizes = tensor.gradient_sizes
        return 0 if sizes is None else int(test(sizes).any(axis=0).sum())

    # Any error grows with the gradient, so a threshold must part right from wrong cleanly.
    return Region(f"the elements whose gradient in some step {text}", holds, count, density=0.8)


def runs(indices: Array, most: int) -> list[tuple[int, int]]:
    """The first and last index of each of the first runs of consecutive indices."""
    breaks = np.flatnonzero(np.diff(indices) > 1)[:most]
    firsts, lasts = indices[np.r_[0, breaks + 1]], indices[np.r_[breaks, len(indices) - 1]]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))[:most]
