"""Manifolds, row-sparse steps, twiddles and rotary encoding."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlx_backend
import refopt
from benchmarks.euclidean import torch_device, wait_for_torch
from benchmarks.timing import Comparison, Contender
from refopt.arrays import Array, Shape

RATE = 1e-2


def _tables(seed: int) -> Iterator[tuple[refopt.Manifold, Shape]]:
    """On each manifold, random numbers of points with 10 coordinates and with 33 to 160."""
    rng = np.random.default_rng(seed)
    yield refopt.PoincareBall(), (1180, 5)  # WordNet's mammals
    for manifold in (refopt.Sphere(), refopt.PoincareBall(), refopt.Lorentz()):
        for width in (10, int(rng.integers(33, 161))):
            yield manifold, (int(rng.integers(30_000, 90_000)), width)
    yield refopt.Stiefel(), (int(rng.integers(500, 1500)), int(rng.integers(32, 96)))


def _problem(manifold: refopt.Manifold, shape: Shape) -> tuple[Array, Array]:
    rng = np.random.default_rng(0)
    g = rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[-1]))
    return manifold.random(shape, rng).astype(np.float32), g


def _ours(
    rule: str,
    manifold: refopt.Manifold,
    x: Array,
    gradient: Callable[[], Any],
    one_thread: bool = False,
) -> Contender:
    optimizer, g = getattr(mlx_backend, rule)(RATE, manifold=manifold), {"x": gradient()}
    if one_thread:
        optimizer.to_device(mx.default_stream(mx.default_device()))
    model = nn.Module()
    model.x = mx.array(x)

    def step() -> None:
        optimizer.update(model, g)
        mx.eval(model.state, optimizer.state)

    return Contender(step, lambda: np.array(model.x) - x)


def _geoopt(
    rule: str, manifold: refopt.Manifold, x: Array, g: Any, canonical: bool = False
) -> Contender:
    import geoopt
    import torch

    from conformance.targets.geoopt import their_manifold

    device = torch_device()
    theirs = geoopt.Stiefel() if canonical else their_manifold(manifold, torch.float32)
    point = geoopt.ManifoldParameter(torch.tensor(x, device=device), manifold=theirs.to(device))
    optimizer = getattr(geoopt.optim, rule)([point], lr=RATE)
    if isinstance(g, tuple):
        gradient = torch.sparse_coo_tensor(
            g[0][None], g[1], x.shape, device=device, check_invariants=False
        )
    else:
        gradient = torch.tensor(g, device=device)
    point.grad = gradient

    def step() -> None:
        optimizer.step()
        if isinstance(manifold, refopt.Lorentz):
            gradient[..., 0].neg_()  # its step has negated this column of the caller's gradient
        wait_for_torch()

    # Its QR and Cayley retractions agree with the polar one to first order at most.
    tolerance = None if canonical else 5e-2 if isinstance(manifold, refopt.Stiefel) else 2e-3
    return Contender(step, lambda: point.detach().cpu().numpy() - x, tolerance)


def manifolds(peers: set[str], seed: int) -> Iterator[Comparison]:
    """Dense Riemannian steps."""
    for manifold, shape in _tables(seed):
        x, g = _problem(manifold, shape)
        for rule in ("RiemannianAdam", "RiemannianSGD"):
            ours = partial(_ours, rule, manifold, x, partial(mx.array, g))
            contenders: dict[str, Callable[[], Contender]] = {"ours": ours}
            if mx.default_device() == mx.cpu:
                contenders["ours, one thread"] = partial(ours, one_thread=True)
            if "geoopt" in peers:
                contenders["geoopt"] = partial(_geoopt, rule, manifold, x, g)
            if "geoopt" in peers and isinstance(manifold, refopt.Stiefel):
                contenders["geoopt, canonical"] = partial(_geoopt, rule, manifold, x, g, True)
            yield Comparison("manifolds", f"{rule}, {type(manifold).__name__} {shape}", contenders)


def sparse(peers: set[str]) -> Iterator[Comparison]:
    """1,024 rows of a table in the ball."""
    for length in (100_000, 1_000_000):
        ball, rng = refopt.PoincareBall(), np.random.default_rng(1)
        x, g = _problem(ball, (length, 32))
        rows = rng.choice(length, 1024, replace=False)
        dense = np.zeros_like(g)
        dense[rows] = g[rows]

        def gradient(rows: Array = rows, values: Array = g[rows]) -> Any:
            return refopt.RowGradient(mx.array(rows), mx.array(values))

        contenders: dict[str, Callable[[], Contender]] = {
            "ours": partial(_ours, "RiemannianAdam", ball, x, gradient),
            "ours, dense": partial(_ours, "RiemannianAdam", ball, x, partial(mx.array, dense)),
        }
        if "geoopt" in peers:
            contenders["geoopt"] = partial(
                _geoopt, "SparseRiemannianAdam", ball, x, (rows, g[rows])
            )
        yield Comparison("sparse", f"RiemannianAdam, 1,024 of {length:,} rows", contenders)


def twiddles(peers: set[str]) -> Iterator[Comparison]:
    """The gradient of the encoder–decoder loss, and a step."""

    def contender(package: Any, convert: Any, wait: Any, n: int, batch: int) -> Contender:
        rng = np.random.default_rng(0)
        exact = refopt.butterfly.exact_twiddles(n)
        start = (exact + rng.normal(0, 0.05, exact.shape)).astype(np.float32)
        signal, pair = (
            convert(rng.uniform(-1, 1, (batch, n)).astype(np.float32)),
            [convert(start)] * 2,
        )
        optimizer = package.TwiddleOptState("adam", start.size, start.size)

        def step() -> None:
            gradients = package.butterfly.loss_gradient(*pair, signal)
            pair[:] = optimizer.step_pair(*pair, *gradients, lr=1e-3, grad_clip=1.0)
            wait(pair)

        return Contender(step, lambda: np.array(pair[0]) - start)

    for n, batch in ((1024, 64), (64, 8)):
        contenders: dict[str, Callable[[], Contender]] = {
            "ours": partial(contender, mlx_backend, mx.array, mx.eval, n, batch),
            "NumPy reference": partial(contender, refopt, np.array, len, n, batch),
        }
        yield Comparison("twiddles", f"training step, N = {n}, batch {batch}", contenders)


def rotary(peers: set[str]) -> Iterator[Comparison]:
    """A prompt, and one token."""

    def contender(encode: Callable[..., mx.array], shape: Shape, offset: int) -> Contender:
        x = mx.random.normal(shape, key=mx.random.key(0))
        return Contender(
            lambda: mx.eval(encode(x, offset=offset)), lambda: np.array(encode(x, offset=offset))
        )

    for name, shape, offset in (
        ("prefill", (1, 16, 2048, 64), 0),
        ("decode", (1, 16, 1, 64), 1000),
    ):
        for pairing in ("halves", "adjacent"):
            fast = partial(
                mx.fast.rope, dims=64, traditional=pairing == "adjacent", base=1e4, scale=1.0
            )
            contenders: dict[str, Callable[[], Contender]] = {
                "ours": partial(
                    contender, mlx_backend.RotaryEncoding(64, pairing=pairing), shape, offset
                ),
                "mx.fast.rope": partial(contender, fast, shape, offset),
            }
            yield Comparison("rotary", f"{name} {shape}, {pairing}", contenders)
