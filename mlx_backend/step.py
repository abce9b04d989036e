"""One step of the whole optimizer, as a pure function for `mx.compile`."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

import refopt
from mlx_backend import clipping
from mlx_backend.arithmetic import arithmetic_of, coefficients_of
from mlx_backend.layout import Cohort, Pack
from mlx_backend.rows import Rows, summed
from mlx_backend.scalars import scalar
from mlx_backend.storage import Fields, Moments, widened

Place = mx.Device | mx.DeviceType | mx.Stream | mx.ThreadLocalStream
Gradient = mx.array | tuple[mx.array, mx.array]  # dense, or indices and values

WORTH_THREADS = 1 << 18  # elements


@dataclass
class Work:
    """One pack on its way through the step. With `rows`, the arrays hold just those rows."""

    cohort: int
    pack: Pack
    stream: Any
    x: mx.array
    g: mx.array
    fields: Fields
    rows: Rows | None = None


def step(
    cohorts: Sequence[Cohort],
    limits: refopt.Clipping,
    place: Place | None,
    ranks: Any,
    xs: dict[str, mx.array],
    gs: dict[str, Gradient],
    totals: dict[str, mx.array],
    counts: list[mx.array],
    arrays: list[Fields],
) -> tuple[list[Work], dict[str, mx.array], list[mx.array]]:
    """The packs after the step, the optimizer-wide numbers, and each cohort's count."""
    packs = [(i, pack) for i, cohort in enumerate(cohorts) for pack in cohort.packs]
    streams = _deal([pack for _, pack in packs], place or mx.default_device())
    works = [
        _gather(i, pack, stream, xs, gs, fields)
        for (i, pack), stream, fields in zip(packs, streams, arrays, strict=True)
    ]
    busy = [work for work in works if work.g.size]
    totals, accepted = dict(totals), None
    if limits.measures:
        totals["grad_norm"] = _total_norm(busy, ranks)
    if limits.skips:
        accepted = scalar(totals["grad_norm"] < float("inf"))
        totals["skipped_steps"] = totals["skipped_steps"] + ~accepted

    @functools.cache
    def scalars(cohort: int, stream: int) -> Any:
        rule, lr_scale, _ = cohorts[cohort]
        own = scalar if stream == id(streams[0]) else _copied
        t = own((totals["step"] if rule.shared_step else counts[cohort]) + 1)
        lr = totals["learning_rate"]
        lr = own(lr if lr_scale == 1 else lr * scalar(lr_scale))
        k = coefficients_of(rule, lr, t)
        factor = limits.max_grad_norm and own(clipping.factor(limits, totals["grad_norm"]))
        return t, k, factor, accepted if accepted is None else own(accepted)

    for work in busy:
        with mx.stream(work.stream):
            own = scalars(work.cohort, id(work.stream))
            _advance(work, cohorts[work.cohort].rule, limits, *own)
        if work.rows:
            totals["skipped_rows"] = totals["skipped_rows"] + work.rows.outside.astype(mx.uint64)
    taken = 1 if accepted is None else accepted
    step = totals["step"] + taken
    counts = [
        step if cohort.rule.shared_step else count + taken
        for cohort, count in zip(cohorts, counts, strict=True)
    ]
    return works, totals | {"step": step}, counts


def _gather(
    cohort: int,
    pack: Pack,
    stream: Any,
    xs: dict[str, mx.array],
    gs: dict[str, Gradient],
    fields: Fields,
) -> Work:
    with mx.stream(stream):
        x = pack.join([xs[member.path] for member in pack.members])
        gradients: list[Any] = [gs[member.path] for member in pack.members]
        if not isinstance(gradients[0], tuple):
            return Work(cohort, pack, stream, x, pack.join(gradients), fields)
        indices, values = gradients[0]
        if not values.size or not x.size:
            return Work(cohort, pack, stream, x, mx.zeros(0), fields)
        picked = summed(indices, values, len(x))
        fields = {name: table[picked.indices] for name, table in fields.items()}
        return Work(cohort, pack, stream, x[picked.indices], picked.values, fields, picked)


def _total_norm(works: list[Work], ranks: Any) -> mx.array:
    whole: list[mx.array] = []
    partial: list[mx.array] = []
    for work in works:
        with mx.stream(work.stream):
            pieces = clipping.shortened((work.rows.counted if work.rows else work.g).reshape(-1))
        (partial if work.pack.members[0].partial else whole).extend(pieces)
    if ranks is not None:
        own = clipping.joint_norm(partial).astype(mx.float32).reshape(1)
        whole.append(mx.distributed.all_gather(own, group=ranks))
    return clipping.joint_norm(whole).astype(mx.float32)


def _advance(
    work: Work,
    rule: refopt.Rule[Any],
    limits: refopt.Clipping,
    t: mx.array,
    k: Any,
    factor: mx.array | None,
    accepted: mx.array | None,
) -> None:
    g, shape = widened(work.g), work.x.shape if work.rows else work.pack.members[0].shape
    if limits.max_tensor_norm:
        size = clipping.norm(work.rows.counted if work.rows else work.g, len(shape))
        factor = clipping.factor(limits, size)
    if factor is not None:
        g = g * factor
    if limit := limits.max_grad_value:
        g = mx.clip(g, scalar(-limit), scalar(limit))
    if work.rows:
        accepted = scalar(work.rows.usable if accepted is None else accepted & work.rows.usable)
    state = Moments(rule, shape, work.fields, t, accepted, work.rows.rank if work.rows else None)
    master = state.master(work.x)
    new = arithmetic_of(rule).advance(rule, k, master, g.astype(master.dtype), state)
    work.x = state.rounded(new, master, work.x.dtype)
    work.fields = {name: state.new[name] for name in work.fields}


def _deal(packs: list[Pack], place: Place) -> list[Any]:
    """A stream for each pack. A CPU stream is one thread, so there the packs take turns."""
    on_cpu = isinstance(place, mx.Device | mx.DeviceType) and place == mx.cpu
    if on_cpu and sum(pack.size for pack in packs if not pack.members[0].sparse) >= WORTH_THREADS:
        return [_cpu_streams()[i % len(_cpu_streams())] for i in range(len(packs))]
    return [place] * len(packs)


def _copied(value: mx.array) -> mx.array:
    """A scalar for one stream. Streams that shared one would wait for each other."""
    return (value * mx.array([1], value.dtype)).reshape(())


@functools.cache
def _cpu_streams() -> list[Any]:
    # Memory bandwidth is used up long before a large machine's cores are.
    others = min(os.cpu_count() or 1, 8) - 1
    return [mx.cpu, *(mx.new_thread_local_stream(mx.cpu) for _ in range(others))]
