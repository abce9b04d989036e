"""The Euclidean rules: the backend, `mlx.optimizers`, PyTorch and optax."""

import functools
import itertools
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
from mlx.utils import tree_map

import mlx_backend
from benchmarks.by_hand import BY_HAND
from benchmarks.graph import kernels_and_bytes
from benchmarks.timing import Comparison, Contender
from mlx_backend.kernels.counting import cost_of_step
from refopt.arrays import Array, Shape
from refopt.registry import rule_named, rules

RATE = 1e-2
IN_MLX_TOO = [name for name in rules() if hasattr(mlx.optimizers, name)]
# Riemannian rules have a suite of their own. Any other elementwise rule needs a contender.
ELEMENTWISE = [
    name for name, kind in rules().items() if kind().elementwise and not hasattr(kind, "manifold")
]
COMPARED = [name for name in rules() if name in IN_MLX_TOO + ELEMENTWISE]
# With these settings, every library below computes the same rule.
SETTINGS: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.9},
    "Adam": {"bias_correction": True},
    "AdamW": {"bias_correction": True},
    "Muon": {"weight_decay": 0.0},
}


class Job(NamedTuple):
    """One rule on one tree."""

    rule: str
    shapes: tuple[Shape, ...]
    dtype: str
    clipped: bool

    @property
    def clip(self) -> float | None:
        """About half the gradients' norm: a much smaller step would not show in bfloat16."""
        return sum(map(math.prod, self.shapes)) ** 0.5 / 4 if self.clipped else None


@functools.lru_cache(1)
def _values(shapes: tuple[Shape, ...]) -> tuple[list[Array], list[Array]]:
    """Parameters and gradients that bfloat16 holds exactly."""
    rng = np.random.default_rng(0)
    xs, gs = ([rng.integers(-127, 128, s, np.int8) for s in shapes] for _ in range(2))
    return [x / np.float32(4096) for x in xs], [g / np.float32(128) for g in gs]


def _tree(arrays: list[Array], dtype: str) -> dict[str, Any]:
    return {"layers": [{"weight": mx.array(a).astype(getattr(mx, dtype))} for a in arrays]}


def _on_mlx(
    job: Job, build: Callable[[nn.Module], Any], compiled: bool, tolerance: float | None
) -> Contender:
    xs, gs = _values(job.shapes)
    model = nn.Module()
    model.layers = _tree(xs, job.dtype)["layers"]
    gradients = _tree(gs, job.dtype)
    update, state = build(model)
    state = [model.state, state]
    mx.eval(state, gradients)
    update = mx.compile(update, inputs=state, outputs=state) if compiled else update

    def step() -> None:
        update(gradients)
        mx.eval(state)

    def graph() -> tuple[int, int]:
        return kernels_and_bytes(lambda: update(gradients), state, gradients)

    def moved() -> Array:
        return np.array(model.layers[0]["weight"].astype(mx.float32)) - xs[0]

    return Contender(step, moved, tolerance, graph if job.rule in ELEMENTWISE else None)


def ours(job: Job, compiled: bool = False, one_thread: bool = False, **settings: Any) -> Contender:
    # Each parameter counts its own steps, as it does by default.
    settings |= SETTINGS.get(job.rule, {}) | {"max_grad_norm": job.clip, "shared_step": False}
    settings["dialect"] = "mlx" if job.rule in IN_MLX_TOO else None
    make = functools.partial(getattr(mlx_backend, job.rule), _rate(job), **settings)
    optimizer = make()
    if one_thread:
        optimizer.to_device(mx.default_stream(mx.default_device()))

    def build(model: nn.Module) -> Any:
        optimizer.init(model.trainable_parameters())
        return lambda gradients: optimizer.update(model, gradients), optimizer.state

    def on_metal() -> tuple[int, int]:
        return cost_of_step(make(), [mx.zeros(s, getattr(mx, job.dtype)) for s in job.shapes])

    contender = _on_mlx(job, build, compiled, _tolerance(job))
    counts = contender.graph and not compiled and not one_thread
    return contender._replace(graph=on_metal if counts else None)


def mlx_own(job: Job, compiled: bool, master: bool = False) -> Contender:
    """`mlx.optimizers`. With `master`, it updates a float32 copy, as careful users have it do."""

    def build(model: nn.Module) -> Any:
        kind = getattr(mlx.optimizers, job.rule) if job.rule in IN_MLX_TOO else BY_HAND[job.rule]
        optimizer = kind(_rate(job), **SETTINGS.get(job.rule, {}))
        copy = tree_map(lambda x: x.astype(mx.float32), model.parameters()) if master else {}
        optimizer.init(copy or model.trainable_parameters())

        limit = job.clip

        def update(gradients: Any) -> None:
            if master:
                gradients = tree_map(lambda g: g.astype(mx.float32), gradients)
            if limit:
                gradients, _ = mlx.optimizers.clip_grad_norm(gradients, limit)
            if not master:
                optimizer.update(model, gradients)
                return
            copy.update(optimizer.apply_gradients(gradients, copy))
            model.update(tree_map(lambda x: x.astype(getattr(mx, job.dtype)), copy))

        return update, [optimizer.state, copy]

    return _on_mlx(
        job, build, compiled, _tolerance(job) if master or job.dtype == "float32" else None
    )


def _rate(job: Job) -> float:
    return 100.0 if job.rule == "Prodigy" else RATE  # its first steps are 1e-6 of that


def _tolerance(job: Job) -> float:
    # A GPU may multiply matrices with 11 bits, and the last rounding to 16 bits may flip.
    return 1e-2 if job.rule == "Muon" or job.dtype != "float32" else 1e-3


def pytorch(job: Job, variant: str) -> Contender:
    import torch

    device = torch_device()
    xs, gs = _values(job.shapes)
    parameters = [torch.nn.Parameter(torch.tensor(x, device=device)) for x in xs]
    for parameter, g in zip(parameters, gs, strict=True):
        parameter.grad = torch.tensor(g, device=device)
    optimizer = torch.optim.AdamW(parameters, RATE, **{variant: True})

    def step() -> None:
        optimizer.step()
        wait_for_torch()

    return Contender(step, lambda: parameters[0].detach().cpu().numpy() - xs[0])


def torch_device() -> Any:
    """PyTorch's name for MLX's default device."""
    import torch

    return "cpu" if mx.default_device() == mx.cpu else torch.accelerator.current_accelerator()


def wait_for_torch() -> None:
    import torch

    if mx.default_device() != mx.cpu:
        torch.accelerator.synchronize()


def jitted_optax(job: Job) -> Contender:
    import jax
    import optax

    xs, gs = _values(job.shapes)
    parameters, gradients = jax.tree.map(jax.numpy.array, (xs, gs))
    optimizer = optax.adamw(RATE, weight_decay=1e-2)
    run = [parameters, optimizer.init(parameters)]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(parameters: Any, state: Any, gradients: Any) -> Any:
        updates, state = optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state

    def step() -> None:
        run[:] = jax.block_until_ready(update(*run, gradients))

    return Contender(step, lambda: np.asarray(run[0][0]) - xs[0])


def comparison(workload: str, job: Job, peers: set[str]) -> Comparison:
    """Everyone who can do this job."""
    partial, wide = functools.partial, job.dtype == "float32"
    contenders: dict[str, Callable[[], Contender]] = {
        "ours": partial(ours, job),
        "ours, in a compiled step": partial(ours, job, compiled=True),
        "ours, one thread": partial(ours, job, one_thread=True),
        "mlx eager": partial(mlx_own, job, compiled=False, master=not wide),
        "mlx compiled": partial(mlx_own, job, compiled=True, master=not wide),
    }
    if mx.default_device() != mx.cpu:
        del contenders["ours, one thread"]
    if not wide:
        contenders["mlx compiled, all 16-bit"] = partial(mlx_own, job, compiled=True)
    elif job.rule == "AdamW" and not job.clip:
        if "torch" in peers:
            contenders |= {f"torch {v}": partial(pytorch, job, v) for v in ("foreach", "fused")}
        if "optax" in peers:
            contenders["optax jit"] = partial(jitted_optax, job)
    name = ", ".join([job.rule, workload, job.dtype, *["clipped"] * bool(job.clip)])
    return Comparison("rules", name, contenders, _least_bytes(job))


def _least_bytes(job: Job) -> int | None:
    """Each array read once and written once, and the gradient read again for its norm."""
    if job.rule not in ELEMENTWISE:
        return None
    blank = rule_named(job.rule)(**SETTINGS.get(job.rule, {})).blank_state((1,))
    moments = sum(array.ndim for array in blank.arrays().values())
    gradient = (4 if job.dtype == "float32" else 2) * (2 if job.clip else 1)
    return sum(int(np.prod(shape)) for shape in job.shapes) * (8 + 8 * moments + gradient)


def narrow_state(workload: str, shapes: tuple[Shape, ...]) -> Comparison:
    """bfloat16 AdamW with each way to keep its state."""
    job = Job("AdamW", shapes, "bfloat16", False)

    def contender(**settings: Any) -> Contender:
        # Eight levels per octave are 9% apart.
        return ours(job, **settings)._replace(tolerance=0.09)

    contenders = {"ours": functools.partial(contender)} | {
        f"{kind} state, {rounding}": functools.partial(
            contender, state_dtype=kind, rounding=rounding
        )
        for kind, rounding in itertools.product(("bfloat16", "int8"), ("residual", "stochastic"))
    }
    return Comparison("narrow", f"AdamW, {workload}, bfloat16", {**contenders})


def layer_drop(shapes: tuple[Shape, ...], seed: int) -> Comparison:
    """In each step, 27 random layers of 30 have gradients."""

    def contender(library: Any) -> Contender:
        xs, gs = _values(shapes)
        model, rng, each = nn.Module(), random.Random(seed), len(shapes) // 30
        model.layers, gradients = _tree(xs, "float32")["layers"], _tree(gs, "float32")["layers"]
        optimizer = library.AdamW(RATE, bias_correction=False)
        optimizer.init(model.trainable_parameters())

        def step() -> None:
            dropped = rng.sample(range(30), 3)
            kept: list[Any] = [{} if i // each in dropped else g for i, g in enumerate(gradients)]
            optimizer.update(model, {"layers": kept})
            mx.eval(model.state, optimizer.state)

        return Contender(step, lambda: np.array(model.layers[0]["weight"]) - xs[0])

    contenders: dict[str, Callable[[], Contender]] = {
        "ours": functools.partial(contender, mlx_backend),
        "mlx eager": functools.partial(contender, mlx.optimizers),
    }
    return Comparison("subsets", "AdamW, lora, 27 random layers of 30", contenders)
