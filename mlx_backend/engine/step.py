"""One step of the whole optimizer, as a pure function for `mx.compile`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

import refopt
from mlx_backend.engine import clipping
from mlx_backend.engine.cpu import WORTH_THREADS, Lane, Place, is_large_on_cpu, lanes_for
from mlx_backend.engine.rows import Rows, summed
from mlx_backend.engine.update import arithmetic_of, coefficients_of
from mlx_backend.kernels.scalars import scalar, sharing_literals
from mlx_backend.kernels.workarounds import slices
from mlx_backend.state.fields import Fields, Moments, widened
from mlx_backend.state.packing import Cohort, Pack

Gradient = mx.array | tuple[mx.array, mx.array]  # dense, or indices and values


@dataclass
class Work:
    """One pack on its way through the step. With `rows`, the arrays hold just those rows."""

    cohort: int
    pack: Pack
    lane: Lane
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
    elements = sum(pack.size for _, pack in packs if not pack.members[0].sparse)
    lanes = lanes_for(place or mx.default_device(), elements)
    works = [
        _gather(i, pack, next(lanes), xs, gs, fields)
        for (i, pack), fields in zip(packs, arrays, strict=True)
    ]
    busy = [work for work in works if work.g.size]
    totals, accepted = dict(totals), None
    if limits.measures:
        with sharing_literals({}):
            totals["grad_norm"] = _total_norm(busy, ranks)
    if limits.skips:
        accepted = scalar(totals["grad_norm"] < float("inf"))
        totals["skipped_steps"] = totals["skipped_steps"] + ~accepted

    def counted(taken: mx.array | int) -> tuple[mx.array, list[mx.array]]:
        shared = totals["step"] + taken
        pairs = zip(cohorts, counts, strict=True)
        return shared, [shared if c.rule.shared_step else count + taken for c, count in pairs]

    next_step, numbers = counted(1)

    @functools.cache
    def scalars(cohort: int, lane: Lane) -> Any:
        rule, lr_scale, _ = cohorts[cohort]
        t, lr = lane.own(numbers[cohort]), lane.own(totals["learning_rate"])
        k = coefficients_of(rule, lr if lr_scale == 1 else scalar(lr * scalar(lr_scale)), t)
        if limits.max_grad_norm:
            k.clip_factor = scalar(clipping.factor(limits, lane.own(totals["grad_norm"])))
        return t, k, accepted if accepted is None else lane.own(accepted)

    def advance(work: Work) -> None:
        rule, lane = cohorts[work.cohort].rule, work.lane
        with lane.entered():
            t, k, own_accepted = scalars(work.cohort, lane)
            if work.fields and is_large_on_cpu(work.x):
                k = lane.paced(k, work.x, len(work.pack.members), arithmetic_of(rule).VECTORIZABLE)
            _advance(work, rule, limits, t, k, own_accepted)
            lane.results.append(work.x)

    for work in busy:
        points = 0 < cohorts[work.cohort].rule.coupled_axes < work.x.ndim
        if points and not work.rows and not limits.max_tensor_norm:
            _in_pieces(work, lanes, advance)
        else:
            advance(work)
        if work.rows:
            totals["skipped_rows"] = totals["skipped_rows"] + work.rows.outside.astype(mx.uint64)
    if accepted is not None:
        next_step, numbers = counted(accepted)
    return works, totals | {"step": next_step}, numbers


def _gather(
    cohort: int,
    pack: Pack,
    lane: Lane,
    xs: dict[str, mx.array],
    gs: dict[str, Gradient],
    fields: Fields,
) -> Work:
    with lane.entered():
        x = pack.join([xs[member.path] for member in pack.members])
        gradients: list[Any] = [gs[member.path] for member in pack.members]
        if not isinstance(gradients[0], tuple):
            return Work(cohort, pack, lane, x, pack.join(gradients), fields)
        indices, values = gradients[0]
        if not values.size or not x.size:
            return Work(cohort, pack, lane, x, mx.zeros(0), fields)
        picked = summed(indices, values, len(x))
        fields = {name: table[picked.indices] for name, table in fields.items()}
        return Work(cohort, pack, lane, x[picked.indices], picked.values, fields, picked)


def _in_pieces(work: Work, lanes: Iterator[Lane], advance: Callable[[Work], None]) -> None:
    """Share a large table of points among threads. Its many passes are worth a copy at the end."""
    count = min(work.lane.among, len(work.x), 2 * work.x.size // WORTH_THREADS)
    if count < 2:
        advance(work)
        return
    x, g, *fields = (slices(a, count, 0) for a in (work.x, work.g, *work.fields.values()))
    pieces = [
        replace(work, lane=next(lanes), x=x, g=g, fields=dict(zip(work.fields, own, strict=True)))
        for x, g, *own in zip(x, g, *fields, strict=True)
    ]
    for piece in pieces:
        advance(piece)
    with next(lanes).entered():
        work.x = mx.concatenate([piece.x for piece in pieces])
    with next(lanes).entered():
        work.fields = {
            n: mx.concatenate([piece.fields[n] for piece in pieces]) for n in work.fields
        }


def _total_norm(works: list[Work], ranks: Any) -> mx.array:
    whole: list[mx.array] = []
    partial: list[mx.array] = []
    for work in works:
        with work.lane.entered():
            pieces = clipping.shortened((work.rows.counted if work.rows else work.g).flatten())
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
    accepted: mx.array | None,
) -> None:
    g, shape = widened(work.g), work.x.shape if work.rows else work.pack.members[0].shape
    if limits.max_tensor_norm:
        size = clipping.norm(work.rows.counted if work.rows else work.g, len(shape))
        g = g * clipping.factor(limits, size)
    elif limits.max_grad_norm:
        g = g * k.clip_factor
    if limit := limits.max_grad_value:
        g = mx.clip(g, scalar(-limit), scalar(limit))
    if work.rows:
        accepted = scalar(work.rows.usable if accepted is None else accepted & work.rows.usable)
    # g++ vectorizes a short kernel and not a long one, while a GPU cares for the bytes alone.
    ranks, cut = work.rows.rank if work.rows else None, is_large_on_cpu(work.x, share=1 / 4)
    state = Moments(rule, shape, work.fields, t, accepted, ranks, cut)
    master = state.master(work.x)
    g = g.astype(master.dtype)
    new = arithmetic_of(rule).advance(rule, k, master, g, state)
    work.x = state.rounded(new, master, g, work.x.dtype)
    work.fields = {name: state.new[name] for name in work.fields}
