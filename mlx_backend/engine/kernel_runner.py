"""Hands the packs of one step to their generated kernels."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_backend.contract.fields import Fields
from mlx_backend.engine.kernel_form import FIELD, SUM, measuring_kernel, step_kernel
from mlx_backend.engine.routes import Stop
from mlx_backend.engine.rows import Rows
from mlx_backend.kernels.generator.kernel import Inputs, Kernel, Role
from mlx_backend.kernels.launchers.cpu import CpuLaunch, Job, running
from mlx_backend.kernels.launchers.launcher import Action, Launch, Launcher
from mlx_backend.kernels.norms import norm_of_each
from mlx_backend.kernels.self_check import checked_launch


class Bound(NamedTuple):
    """A pack's launch, the call of it, and the table that has its members' tags."""

    launch: Launch
    call: Callable[..., Inputs]
    table: mx.array


class KernelRunner:
    """Reads the old values from `state`, and this step's rates and norm from `totals`."""

    def __init__(
        self,
        launcher: Launcher | None,
        state: dict[str, Any],
        totals: dict[str, Any],
        vectors: list[mx.array],
    ) -> None:
        self._vectors = vectors
        self._launcher, self._state, self._totals = launcher, state, totals
        self.name = launcher.name if launcher else "graph"
        self._tensor_norms: dict[Stop, mx.array] = {}
        self._jobs: list[Job] = []

    def can_step(self, stop: Stop) -> bool:
        """Whether there is a kernel for this pack."""
        if self._launcher and self._launcher not in stop.bound:
            stop.bound[self._launcher] = _bound(self._launcher, stop)
        return bool(stop.bound.get(self._launcher))

    def measure_each(self, stop: Stop, gs: list[mx.array]) -> mx.array:
        """The norm of each member's gradient, which the step of this pack will then clip by."""
        self._tensor_norms[stop] = norm_of_each(gs, self._launcher)
        return self._tensor_norms[stop]

    def step(
        self, stop: Stop, xs: list[mx.array], gs: list[mx.array], claimed_x: bool | None
    ) -> tuple[list[mx.array], Fields]:
        """The new parameters and fields. On a CPU they get their values from `pending`.

        Unless `claimed_x` is None, the fields may be overwritten. If it is true, so may x.
        """
        launch, call, table = stop.bound[self._launcher]
        inputs = self._inputs(stop, launch.kernel, x=xs, g=gs)
        if not isinstance(launch, CpuLaunch):
            return _results(call(inputs, table))
        # One tile writes a member's scalars while the others still read them.
        own = [k for k in launch.outputs if launch.kernel.role_of(k) is not Role.PER_MEMBER]
        owned = [] if claimed_x is None else [k for k in own if claimed_x or k != "x"]
        outputs, job = launch.prepare(inputs, table, owned)
        self._jobs.append(job)
        return _results(outputs)

    def measure(self, stop: Stop, xs: list[mx.array], gs: list[mx.array]) -> Fields | None:
        """Partial sums of the rule's terms, or None if there is no kernel for them."""
        if not (self._launcher and self.can_step(stop)):
            return None
        if (key := (self._launcher, SUM)) not in stop.bound:
            kernel = measuring_kernel(stop.switches, stop.bound[self._launcher].launch.kernel)
            stop.bound[key] = _bound_to(self._launcher, stop, kernel)
        if not stop.bound[key]:
            return None
        launch, call, table = stop.bound[key]
        sums = call(self._inputs(stop, launch.kernel, x=xs, g=gs), table)
        return {name.removeprefix(SUM): array for name, array in sums.items()}

    def pending(self, threads: int) -> list[Action]:
        """What must be called before the results of `step` are read."""
        return [running(self._jobs, threads)] if self._jobs else []

    def step_rows(self, stop: Stop, table: mx.array, rows: Rows) -> tuple[mx.array, Fields] | None:
        """The new values of a table's rows and of their fields, or None if there is no kernel."""
        launcher, values = self._launcher, rows.values
        kernel = launcher and step_kernel(
            stop.switches, table.shape, table.dtype, values.dtype, True
        )
        launch = launcher and kernel and checked_launch(launcher, kernel, [values.shape])
        if not launch:
            return None
        indices, ranks = rows.indices, rows.rank
        if (points := math.prod(table.shape[1:]) // launch.kernel.width) > 1:
            indices, ranks = (a[:, None] * points + mx.arange(points) for a in (indices, ranks))
        if stop.switches.clipping.max_tensor_norm:
            self.measure_each(stop, [rows.counted])
        own = {"indices": indices, "ranks": ranks, "usable": rows.usable}
        inputs = self._inputs(stop, launch.kernel, x=table, g=[values], **own)
        return _results(launch(inputs, launch.tagged(stop.tags)))

    def _inputs(self, stop: Stop, kernel: Kernel, **own: Any) -> Inputs:
        state, totals = self._state, self._totals
        own["numbers"], own["learning_rate"] = self._vectors[stop.vector], totals["learning_rate"]
        own["step"], own["counts"] = state["step"], state["counts"]
        own["grad_norm"], own["tensor_norms"] = (
            totals.get("grad_norm"),
            self._tensor_norms.get(stop),
        )
        for name, array in state["packs"][stop.name].items():
            own[FIELD + name] = array
        return {name: own[name] for name in kernel.operands}


def _bound(launcher: Launcher, stop: Stop) -> Bound | None:
    shapes, dtype = stop.pack.shapes, getattr(mx, stop.pack.members[0].dtype)
    kernel = step_kernel(stop.switches, shapes[0], dtype, stop.gradient_dtype, False)
    return _bound_to(launcher, stop, kernel)


def _bound_to(launcher: Launcher, stop: Stop, kernel: Kernel | None) -> Bound | None:
    shapes = stop.pack.shapes
    key = launcher, kernel, shapes
    if key not in stop.shared:
        launch = kernel and checked_launch(launcher, kernel, shapes)
        # Compiled, a launch and the views of its results are built without Python.
        stop.shared[key] = launch, mx.compile(launch) if launch and launcher.traceable else launch
    launch, call = stop.shared[key]
    return launch and Bound(launch, call, launch.tagged(stop.tags))


def _results(outputs: Inputs) -> tuple[Any, Fields]:
    x = outputs.pop("x")
    return x, {name.removeprefix(FIELD): array for name, array in outputs.items()}
