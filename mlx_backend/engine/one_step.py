"""One step along a route: measure the gradients, step each pack, and store everything at once."""

import functools
import operator
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_backend.contract.fields import Fields
from mlx_backend.contract.numbers import unscaling_by
from mlx_backend.contract.step import is_taken
from mlx_backend.engine import cpu, tree_phase, turns
from mlx_backend.engine.checks import check_gradient
from mlx_backend.engine.graph_runner import GraphRunner
from mlx_backend.engine.kernel_runner import KernelRunner
from mlx_backend.engine.routes import Route, Stop
from mlx_backend.engine.rows import (
    WORTH_WRITING,
    Rows,
    explaining_lost_rows,
    refuse_outside,
    summed,
    with_rows,
    writing_rows,
)
from mlx_backend.engine.trees import Pairs
from mlx_backend.kernels import device
from mlx_backend.kernels.norms import joint_norm, shortened
from mlx_backend.kernels.workarounds import clean_up_when_thread_ends, try_async_eval, try_eval
from mlx_backend.state import tree_values
from mlx_backend.state.loss_scale import LOSS_SCALING, LossScale
from mlx_backend.state.store import StateStore
from refopt.trees import naming


class Rates(NamedTuple):
    """The learning rate and the vectors of numbers for this step, after any schedules."""

    learning_rate: mx.array
    numbers: list[mx.array]


class OneStep:
    """Call `start`, `finish` and `commit`. Only the first raises, and only the last takes effect.

    Attributes:
        totals: The new value of each entry of the state that does not belong to a pack.
        kernels: What the packs ran: a launcher's name, or "graph" if none had a kernel.
    """

    def __init__(
        self,
        store: StateStore,
        route: Route,
        rates: Rates,
        place: device.Place | None,
        pairs: Pairs,
        curvatures: dict[str, mx.array],
        loss_scale: LossScale | None,
    ) -> None:
        clean_up_when_thread_ends()
        if not loss_scale and LOSS_SCALING in store.state.get("own", ()):
            raise ValueError(
                "the state has a loss scale, but this optimizer has no loss_scaling. "
                f"Pass that, or delete state[{LOSS_SCALING!r}]"
            )
        self._loss_scale = loss_scale
        self.state, self.clipping, self.route = store.state, store.settings.clipping, route
        self.place, self.kernels, self._rule = place, "graph", store.settings.rule
        self.totals: dict[str, Any] = rates._asdict() | store.without_plan()
        self._store, self._curvatures = store, curvatures
        self._tree_values = tree_values.ensure(store) if route.sums_over_tree else {}
        self._vectors = self._vectors_with(self._tree_values)
        self._fields: dict[str, Fields] = {}
        self._row_writes: list[Any] = []
        if not self.clipping.skips:
            self._count(taken=1)  # now, so that a CPU evaluates it together with the inputs
        here = device.current()
        # A GPU's kernels are nodes of the graph, so there a trace needs nothing of its own.
        is_lazy = bool(here.launcher and here.launcher.traceable)
        with explaining_lost_rows(bool(route.row_positions)):
            self._is_eager = not is_lazy and try_async_eval(self._inputs(pairs))
        is_traced = not is_lazy and not self._is_eager
        self._launcher = None if is_traced else here.launcher
        self._generated = KernelRunner(self._launcher, self.state, self.totals, self._vectors)
        all_alike = is_traced and here.is_cpu and store.counts_agree
        self._graph = GraphRunner(
            route, self.state, self.totals, self._vectors, is_traced, all_alike
        )
        self._is_cpu = here.is_cpu

    def _vectors_with(self, values: Fields) -> list[mx.array]:
        appended = self._curvatures | tree_phase.in_vectors(self._store.settings, values)
        numbers = self.totals["numbers"]
        if self._loss_scale:
            numbers = [unscaling_by(vector, self._loss_scale.divisor()) for vector in numbers]
        return self.route.vectors(numbers, appended)

    def _keep_own(self, name: str, entry: Fields) -> None:
        self.totals["own"] = self.totals.get("own", self.state["own"]) | {name: entry}

    def _inputs(self, pairs: Pairs) -> list[mx.array]:
        """All that the step reads. Every rank has the same gradients here, in the same order."""
        state, totals = self.state, self.totals
        arrays = [totals.get(name, state[name]) for name in ("step", "counts", "learning_rate")]
        arrays += self._vectors
        for stop in self.route.stops:
            arrays += state["packs"][stop.name].values()
        return arrays + pairs.arrays()

    def start(self, xs: list[Any], gs: list[Any], ranks: Any) -> None:
        """Measure the gradients, count the step, and step the rows of any RowGradients."""
        self._xs, self._gs = xs, gs + self.route.stand_in_gs
        self._dense = [stop for stop in self.route.stops if not stop.has_rows]
        if (sparse := self._summed_rows()) and self._is_eager:
            mx.async_eval(list(sparse.values()))  # together, or a kernel would wait for each
        self._with_kernel = [stop for stop in self._dense if self._generated.can_step(stop)]
        self._graphs = [stop for stop in self._dense if not self._generated.can_step(stop)]
        self._streams = cpu.streams_for(self._graphs, self.place) if self._is_cpu else {}
        if self.clipping.measures:
            self._measure(sparse, ranks)
        if self._tree_values:
            self._sum_over_tree(ranks)
        self._new_rows = {stop: self._stepped_rows(stop, rows) for stop, rows in sparse.items()}
        if sparse:
            self._check_rows(sparse)

    def _sum_over_tree(self, ranks: Any) -> None:
        xs, old = self._xs + self.route.stand_in_xs, self._tree_values

        def measure(stop: Stop) -> Fields:
            own = stop.pick(xs), stop.gradients(self._gs)
            sums = self._generated.measure(stop, *own)
            return sums or self._graph.measure(stop, *own, self._streams.get(stop))

        settings, numbers = self._store.settings, self.totals["numbers"]
        new = tree_phase.combined(settings, old, numbers, self._dense, measure, ranks)
        if (taken := self._graph.taken) is not None:
            new = {name: mx.where(taken, value, old[name]) for name, value in new.items()}
        self._keep_own(tree_values.TREE_VALUES, new)
        self._vectors[:] = self._vectors_with(new)
        self._graph.forget_scalars()
        if self._is_eager:
            mx.async_eval(self._vectors, new)  # every rank joins the others here

    def _check_rows(self, sparse: dict[Stop, Rows]) -> None:
        """Raise for an index out of range, or count it where values cannot be read."""
        outside = [rows.outside for rows in sparse.values()]
        # A graph that both gathers from a table and scatters into it copies the whole table.
        with explaining_lost_rows(True):
            has_values = try_eval([*self._new_rows.values(), outside])
        if not has_values:
            skipped = sum(count.astype(mx.uint64) for count in outside)
            self.totals["skipped_rows"] = self.state["skipped_rows"] + skipped
            return
        mx.synchronize()  # until then, the finished work may still hold the tables
        for stop, rows in sparse.items():
            with naming(stop.pack.members[0].path):
                refuse_outside(rows, stop.pick(self._gs)[0].indices, stop.pack.shapes[0][0])

    def _summed_rows(self) -> dict[Stop, Rows]:
        for position in self.route.row_positions:
            with naming(self.route.paths[position]):
                check_gradient(self._xs[position], self._gs[position])
        given = ((stop, self._gs[stop.positions[0]]) for stop in self.route.stops if stop.has_rows)
        return {
            stop: summed(g.indices, g.values, stop.pack.shapes[0][0])
            for stop, g in given
            if g.values.size
        }

    def _measure(self, sparse: dict[Stop, Rows], ranks: Any) -> None:
        norm, scale = self._norm(sparse, ranks), self._loss_scale
        norm = self.totals["grad_norm"] = norm / scale.divisor() if scale else norm
        if self.clipping.skips:
            taken = is_taken(self._rule, self.clipping, self.totals["numbers"][0], norm)
            self._count(taken)
            self._graph.taken = taken
            self.totals["skipped_steps"] = self.state["skipped_steps"] + ~taken
            if scale:
                self._keep_own(LOSS_SCALING, scale.after(taken))
        if self._is_eager:
            mx.async_eval(self.totals)  # every rank joins the others here, even one without packs

    def _norm(self, sparse: dict[Stop, Rows], ranks: Any) -> mx.array:
        whole: list[mx.array] = [rows.counted for rows in sparse.values()]
        partial: list[mx.array] = []
        for stop in self._dense:
            gs = stop.gradients(self._gs)
            if self.clipping.max_tensor_norm and self._generated.can_step(stop):
                gs = [self._generated.measure_each(stop, gs)]
            elif not self._launcher:
                with device.entered(self._streams.get(stop)):
                    gs = [shortened(self._graph.together(stop, gs))]
            (partial if stop.pack.members[0].partial else whole).extend(gs)
        if ranks is not None:
            own = joint_norm(partial, self._launcher).astype(mx.float32).reshape(1)
            whole.append(mx.distributed.all_gather(own, group=ranks))
        return joint_norm(whole, self._launcher).astype(mx.float32)

    def _count(self, taken: mx.array | int) -> None:
        state, totals = self.state, self.totals
        stepping = self.route.stepping & taken if self.clipping.skips else self.route.stepping
        totals["step"], counts = state["step"] + taken, state["counts"]
        if self.route.sharing is not None:
            counts = mx.where(self.route.sharing & stepping, state["step"], counts)
        totals["counts"] = counts + stepping

    def _stepped_rows(self, stop: Stop, rows: Rows) -> tuple[mx.array, mx.array, Fields]:
        table = self._xs[stop.positions[0]]
        if new := self._generated.step_rows(stop, table, rows):
            self.kernels = self._generated.name
        return rows.indices, *(new or self._graph.step_rows(stop, table, rows))

    def _with_rows(self, table: mx.array, indices: mx.array, rows: mx.array, own: bool) -> mx.array:
        """The table with new rows. One whose memory is the step's `own` gets them in `commit`."""
        if not own:
            return with_rows(table, indices, rows)
        self._row_writes.append(writing_rows(table, indices, rows))
        return table

    def finish(self, owners: Pairs | None) -> list[mx.array]:
        """The new parameters. With `owners`, the old ones will be replaced and are not needed."""
        packs, with_kernel = self.state["packs"], self._with_kernel
        claimed = {}
        if self._launcher is device.CPU:
            many_rows = [s for s, (_, x, _) in self._new_rows.items() if x.size >= WORTH_WRITING]
            claimed = cpu.claim_memory(with_kernel + many_rows, packs, owners)
        new = self._xs + self.route.stand_in_xs
        results = {}
        for stop in with_kernel:
            self.kernels = self._generated.name
            own = stop.pick(new), stop.gradients(self._gs)
            results[stop] = self._generated.step(stop, *own, claimed.get(stop))
        for stop in self._graphs:
            own = stop.pick(new), stop.gradients(self._gs)
            is_turn = bool(stop.periodic) and turns.may_be_turn(self._store, stop.periodic)
            results[stop] = self._graph.step(stop, *own, self._streams.get(stop), is_turn)
        for stop, (indices, x, fields) in self._new_rows.items():
            tables = {
                name: self._with_rows(a, indices, fields[name], stop in claimed)
                for name, a in packs[stop.name].items()
            }
            table = self._with_rows(stop.pick(new)[0], indices, x, claimed.get(stop, False))
            results[stop] = [table], tables
        for stop, (xs, self._fields[stop.name]) in results.items():
            for position, x in zip(stop.positions, xs, strict=True):
                new[position] = x
        return new[: len(self._xs)]

    def commit(self, also: list[Any]) -> None:
        """No Python runs between these calls, so Ctrl-C comes before all of them or after."""
        actions: list[Any] = [
            *self._generated.pending(cpu.threads_for(self.place)),
            *self._row_writes,
            functools.partial(self.state["packs"].update, self._fields),
            functools.partial(self.state.update, self.totals),
            *also,
        ]
        list(map(operator.call, actions))
