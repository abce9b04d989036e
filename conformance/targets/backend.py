"""`mlx_backend` as a target: called plainly, and from inside a caller's `mx.compile`."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

import mlx_backend
import refopt
from conformance.protocol import requests
from conformance.protocol.case import Case, Reply, Request
from conformance.targets.calls import answer_call
from conformance.targets.mlx_device import choose_device, full_products
from conformance.targets.run import Run
from conformance.targets.target import CannotRunError, Target
from mlx_backend.kernels.device import SIMULATOR, Device, acting_as, current
from mlx_backend.kernels.dtypes import from_numpy, to_numpy
from mlx_backend.kernels.launchers import compiler
from mlx_backend.optimizers.base import optimizer_of
from refopt.arrays import Array
from refopt.registry import rules

# These must be right however coarsely a GPU multiplies matrices, so they get its default.
EXACT_MAPS = {f"manifold.{name}" for name in ("project", "exp", "log", "distance")}
# With each rule's own trajectory, these make one run of every rule.
ON_MANIFOLDS = ["*/sphere/trajectory", "*grad/*/trajectory", "twiddle/adam/trajectory"]


def _spec_of(request: Request) -> refopt.Optimizer:
    """A request has no modules, so the backend must be told the batch axes that it means."""
    spec = requests.optimizer_of(request)
    if isinstance(spec.rule, refopt.Muon):
        return replace(spec, rule=replace(spec.rule, batch_axes=spec.rule.batch_axes or 0))
    return spec


class BackendRun(Run):
    def __init__(self, request: Request, compiled: bool) -> None:
        super().__init__(request)
        self.compiled, self.steps_taken = compiled, 0
        self.buffers: dict[str, mx.array] = {}
        self.parameters = {
            path: self.laid_out("parameters", x, from_numpy)
            for path, x in request["parameters"].items()
        }
        self.build()
        if request["state"]:
            start = _spec_of(request), request["parameters"], requests.state_of(request)
            self.optimizer.restore(refopt.Checkpoint.of(*start))
        elif compiled:
            self.optimizer.init(self.parameters)

    def build(self) -> None:
        spec = _spec_of(self.request)
        settings = spec.rule.settings() | (self.request["clipping"] or {}) | {"groups": spec.groups}
        if isinstance(spec.rule, refopt.Muon):  # a request has no modules to tell them from
            settings["batch_axes"] = spec.rule.batch_axes or 0
        optimizer: Any = optimizer_of(type(spec.rule))(**settings)
        self.optimizer = optimizer

        def apply(gradients: dict[str, Any], parameters: dict[str, mx.array]) -> Any:
            # `mx.compile` passes only plain trees, so a RowGradient comes in parts.
            whole = requests.gradients_of({"gradients": gradients}, lambda g: g)
            return optimizer.apply_gradients(whole, parameters)

        state = optimizer.state
        self.apply = mx.compile(apply, inputs=state, outputs=state) if self.compiled else apply

    def step(self, learning_rate: float, step: dict[str, Any]) -> dict[str, Array]:
        if not (self.optimizer.SPEC.READS_RATE_ONCE and self.optimizer.step):
            self.optimizer.learning_rate = learning_rate
        given = requests.gradients_of(step, lambda g: self.laid_out("gradients", g, from_numpy))
        if self.request.get("reuses_gradients"):
            for path, g in given.items():
                given[path] = self.buffers.setdefault(path, mx.zeros_like(g))
                given[path][...] = g
        gradients = {k: g if isinstance(g, mx.array) else vars(g) for k, g in given.items()}
        if self.compiled and self.steps_taken % 2:  # a step must be right with a plan and without
            self.optimizer.plan_step()
        self.parameters |= self.apply(gradients, self.parameters)
        self.steps_taken += 1
        return {path: to_numpy(g) for path, g in given.items() if isinstance(g, mx.array)}

    def saved(self) -> Any:
        return self.optimizer.state.into_item()

    def restore(self, saved: Any) -> None:
        self.optimizer.state.from_item(saved)

    def change(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            setattr(self.optimizer, name, value)

    def edit(self, parameters: dict[str, Array]) -> None:
        self.parameters |= {path: from_numpy(x) for path, x in parameters.items()}

    def reload(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.optimizer.save(path := Path(folder) / "run.cbor", self.parameters)
            rate = self.optimizer.learning_rate
            self.build()
            self.optimizer.learning_rate = rate  # or the load would warn that it differs
            self.optimizer.load(path, self.parameters)

    def evaluation_parameters(self) -> dict[str, Array]:
        values = self.optimizer.evaluation_parameters(self.parameters)
        return {path: to_numpy(x) for path, x in values.items()}

    def outputs(self) -> Reply:
        saved = self.optimizer.checkpoint(self.parameters)
        return {"parameters": saved.parameters} | requests.reply_of(saved.state)


class BackendTarget(Target):
    version = f"MLX {mx.__version__}"  # type: ignore[attr-defined]
    supports = {"*": requests.EVERYTHING}  # noqa: RUF012

    def __init__(self, device: str | None, compiled: bool) -> None:
        if device == SIMULATOR.name:
            if not compiler.fingerprint():
                raise CannotRunError("the simulator needs the C++ compiler g++")
            self.place, self.kernels = mx.Device(mx.cpu), Device(SIMULATOR)
            self.device = f"{device} (a simulation: Metal's source on this CPU, and no Metal ran)"
        else:
            self.place, self.device = choose_device(device)
            with mx.stream(self.place):
                self.kernels = current()
        launcher = self.kernels.launcher
        generated = launcher and (launcher.traceable or not compiled)
        self.version += ", generated kernels" if generated else ", MLX's graph"
        self.name = f"mlx_backend ({'compiled' if compiled else 'eager'})"
        self.compiled = compiled
        self.compiles_slowly = sys.platform == "linux" and self.place == mx.cpu  # it calls g++
        self.fuses = True

    def hasten(self) -> None:
        """On a Linux CPU, MLX has g++ compile each kernel that it fuses, in half a second."""
        if self.compiles_slowly and self.compiled:
            self.sample = [*ON_MANIFOLDS, *(f"{name.lower()}/trajectory" for name in rules())]
            self.version += ", one run of each rule (--thorough runs all cases)"
        elif self.compiles_slowly and self.kernels.launcher is not SIMULATOR:
            self.fuses = False
            self.version += "; other graphs run unfused (--thorough fuses them)"

    def lacks(self, case: Case) -> list[str]:
        return [need for need in case.needs if need == "float64"]

    def run(self, request: Request) -> Reply:
        products = nullcontext() if request.get("function") in EXACT_MAPS else full_products()
        # Training would go on without a kernel that fails its self-check. Here that is a failure.
        strict, fusion = (
            self.kernels._replace(strict=True),
            nullcontext() if self.fuses else _unfused(),
        )
        with mx.stream(self.place), acting_as(strict), products, fusion:
            if request["kind"] == "call":
                return answer_call(request, mlx_backend, mlx_backend, from_numpy, to_numpy)
            return BackendRun(request, self.compiled).finish()


@contextmanager
def _unfused() -> Iterator[None]:
    mx.disable_compile()
    try:
        yield
    finally:
        mx.enable_compile()


def targets(device: str | None) -> list[Target]:
    """Both ways to call the backend. The simulator needs values, so it cannot be compiled."""
    ways = [False] if device == SIMULATOR.name else [False, True]
    return [BackendTarget(device, compiled) for compiled in ways]
