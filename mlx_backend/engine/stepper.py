"""A compiled step for one set of gradients: checked and laid out once, then only called."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_backend.engine import rows
from mlx_backend.engine.checks import check_gradient, evaluates
from mlx_backend.engine.cpu import Place
from mlx_backend.engine.step import step
from mlx_backend.state.fields import dtype_name
from mlx_backend.state.packing import Member
from mlx_backend.state.sharding import Sharding
from mlx_backend.state.store import COUNTERS, Ledger
from refopt.trees import naming

TOTALS = (*COUNTERS, "grad_norm")


class OutdatedPlanError(Exception):
    """The arrays are not of the shapes and dtypes that the plan was made for."""


class Plan:
    """The step of the parameters at these paths, which the ledger has admitted."""

    def __init__(
        self, ledger: Ledger, paths: list[str], place: Place | None, sharding: Sharding
    ) -> None:
        members = [ledger.members[path] for path in paths]
        ranks = sharding.group if sharding.wholes else None
        position = {path: i for i, path in enumerate(paths)}
        self.numbers = [i for i, c in enumerate(ledger.cohorts) if c.members[0].path in position]
        cohorts = [ledger.cohorts[i] for i in self.numbers]
        self.names = [ledger.names[pack] for cohort in cohorts for pack in cohort.packs]
        self.ledger, self.paths, self.members, self.place = ledger, paths, members, place
        self.generation, limits = ledger.generation, ledger.settings.clipping

        def traced(xs: list[Any], gs: list[Any], *state: Any) -> Any:
            # This runs again whenever a shape or dtype changes, so a step pays nothing for it.
            _check(members, xs, gs)
            x_at, g_at = (dict(zip(paths, leaves, strict=True)) for leaves in (xs, gs))
            new: list[Any] = [None] * len(paths)
            with mx.stream(place or mx.default_stream(mx.default_device())):
                works, totals, counts = step(cohorts, limits, place, ranks, x_at, g_at, *state)
            scattered = []
            for number, work in enumerate(works):
                with work.lane.entered():
                    for member, x in zip(work.pack.members, work.pack.split(work.x), strict=True):
                        new[position[member.path]] = x
                if work.rows:
                    where = position[work.pack.members[0].path]
                    scattered.append((number, where, work.rows.indices, work.rows.outside))
            return new, [work.fields for work in works], totals, counts, scattered

        self.compiled: Callable[..., Any] = mx.compile(traced)

    def run(self, xs: list[Any], gs: list[Any], learning_rate: mx.array) -> list[mx.array]:
        """The new parameters. The state changes only once nothing more can go wrong."""
        state = self.ledger.state
        totals = {name: state[name] for name in TOTALS} | {"learning_rate": learning_rate}
        counts, packs = state["counts"], state["packs"]
        old = [packs[name] for name in self.names]
        try:
            new, arrays, totals, new_counts, scattered = self.compiled(
                xs, gs, totals, [counts[i] for i in self.numbers], old
            )
        except ValueError:
            _check(self.members, xs, gs)  # MLX refuses foreign arrays before it traces
            raise
        # A graph that both gathers from a table and scatters into it copies the whole table.
        if scattered and evaluates([(arrays[n], new[i], rest) for n, i, *rest in scattered]):
            for _, where, _, outside in scattered:
                if outside.item():
                    raise IndexError(self._out_of_range(where, xs[where], gs[where][0]))
        for number, where, indices, _ in scattered:
            with mx.stream(self.place or mx.default_stream(mx.default_device())):
                new[where] = rows.with_rows(xs[where], indices, new[where])
                for name, table in old[number].items():
                    arrays[number][name] = rows.with_rows(table, indices, arrays[number][name])
        state.update(totals)
        packs.update(zip(self.names, arrays, strict=True))
        for i, count in zip(self.numbers, new_counts, strict=True):
            counts[i] = count
        return new

    def _out_of_range(self, where: int, table: mx.array, indices: Any) -> str:
        row = next(i for i in indices.flatten().tolist() if not 0 <= i < len(table))
        return (
            f"parameter {self.paths[where]!r}: "
            f"row {row} is out of range for a table of {len(table)} rows"
        )


class ShardedPlan(Plan):
    """The step of this rank's share, between cutting the parameters up and gathering them."""

    def __init__(
        self, ledger: Ledger, paths: list[str], place: Place | None, sharding: Sharding
    ) -> None:
        super().__init__(ledger, [p for p in paths if p in ledger.members], place, sharding)
        self.sharding, self.wholes = sharding, [sharding.wholes[path] for path in paths]

    def run(self, xs: list[Any], gs: list[Any], learning_rate: mx.array) -> list[mx.array]:
        _check(self.wholes, xs, gs)
        if any(isinstance(g, tuple) for g in gs):
            raise OutdatedPlanError
        paths, own = [whole.path for whole in self.wholes], set(self.paths)
        own_xs, own_gs = (
            [self.sharding.own_part(p, a) for p, a in zip(paths, arrays, strict=True) if p in own]
            for arrays in (xs, gs)
        )
        new = dict(zip(self.paths, super().run(own_xs, own_gs, learning_rate), strict=True))
        wanted = [(path, x.shape, x.dtype) for path, x in zip(paths, xs, strict=True)]
        return self.sharding.gather(wanted, [new.get(path) for path in paths])


def _check(members: list[Member], xs: list[Any], gs: list[Any]) -> None:
    for member, x, g in zip(members, xs, gs, strict=True):
        if not isinstance(x, mx.array) or (x.shape, dtype_name(x.dtype)) != member[1:3]:
            raise OutdatedPlanError
        with naming(member.path):
            check_gradient(x, g)
