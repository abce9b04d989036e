"""Hands the packs of one step to their compiled graphs."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_backend.contract.fields import Fields
from mlx_backend.engine.graph_form import ACCEPTED, GraphStep, Scalars, scalars_of, step_rows
from mlx_backend.engine.routes import Route, Stop
from mlx_backend.engine.rows import Rows
from mlx_backend.kernels import device


class GraphRunner:
    """Reads the old values from `state`, and this step's rates and norm from `totals`.

    Attributes:
        all_alike: Whether this graph will only ever see step groups whose members all have a
            gradient and one count. It then needs no scalars for each member, which a CPU is slow
            to spread over a pack.
        taken: Whether the step is taken, if it can be skipped.
    """

    def __init__(
        self,
        route: Route,
        state: dict[str, Any],
        totals: dict[str, Any],
        vectors: list[mx.array],
        is_traced: bool,
        all_alike: bool,
    ) -> None:
        self._route, self._state, self._totals, self._vectors = route, state, totals, vectors
        self._is_traced, self.all_alike = is_traced, all_alike
        self.taken: mx.array | None = None
        self._scalars: dict[Any, Scalars] = {}

    def together(self, stop: Stop, arrays: list[mx.array]) -> mx.array:
        """The members' arrays as one."""
        return GraphStep(stop.switches, stop.pack.shapes).together(arrays)

    def step(
        self, stop: Stop, xs: list[mx.array], gs: list[mx.array], stream: Any, may_be_turn: bool
    ) -> tuple[list[mx.array], Fields]:
        """The new parameters and fields."""
        return self._run("__call__", stop, xs, gs, stream, may_be_turn)

    def measure(self, stop: Stop, xs: list[mx.array], gs: list[mx.array], stream: Any) -> Fields:
        """Partial sums of the rule's terms."""
        return self._run("measure", stop, xs, gs, stream, False)

    def forget_scalars(self) -> None:
        """Take note that the vectors of numbers have changed."""
        self._scalars = {}

    def _run(
        self, method: str, stop: Stop, xs: Any, gs: Any, stream: Any, may_be_turn: bool
    ) -> Any:
        if (key := (method, may_be_turn)) not in stop.bound:
            step = GraphStep(stop.switches, stop.pack.shapes, may_be_turn)
            stop.bound[key] = (
                _once(
                    stop, (method, step), lambda: device.current().compiled(getattr(step, method))
                ),
                _once(stop, stop.pack, lambda: step.slots(stop.first_slot)),
            )
        compiled, slots = stop.bound[key]
        selects = len(xs) > 1 and not self.all_alike
        with device.entered(stream):
            scalars = self._scalars_for(stop, selects, stream)
            return compiled(xs, gs, self._state["packs"][stop.name], scalars, slots)

    def step_rows(self, stop: Stop, table: mx.array, rows: Rows) -> tuple[mx.array, Fields]:
        """It is not compiled, since each number of rows would leave a trace behind."""
        fields, scalars = self._state["packs"][stop.name], self._scalars_for(stop, False, None)
        return step_rows(stop.switches, table, rows, fields, scalars, stop.first_slot)

    def _scalars_for(self, stop: Stop, selects_members: bool, stream: Any) -> Scalars:
        """Packs of one step group share these, if they are on one stream."""
        switches, totals = stop.switches, self._totals
        key = stop.group_slot, id(stream)
        if key not in self._scalars:
            before = self._state["step" if switches.rule.shared_step else "counts"]
            if self.all_alike and before.ndim:
                before = before[stop.group_slot]
            rates = self._vectors[stop.vector], totals["learning_rate"]
            function = functools.partial(scalars_of, switches)
            if not self._is_traced:  # `mx.export_function` takes no part that is compiled already
                function = _once(stop, switches, lambda: device.current().compiled(function))
            self._scalars[key] = function(*rates, before, totals.get("grad_norm"))
            if self.taken is not None:
                self._scalars[key][ACCEPTED] = self.taken
        scalars = self._scalars[key]
        if selects_members and (key, ACCEPTED) not in self._scalars:
            stepping = self._route.stepping
            accepted = stepping & scalars[ACCEPTED] if ACCEPTED in scalars else stepping
            self._scalars[key, ACCEPTED] = scalars | {ACCEPTED: accepted}
        return self._scalars[key, ACCEPTED] if selects_members else scalars


def _once(stop: Stop, key: Any, make: Callable[[], Any]) -> Any:
    if key not in stop.shared:
        stop.shared[key] = make()
    return stop.shared[key]
