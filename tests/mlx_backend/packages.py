"""Calls a manifold's maps in either package, with NumPy arrays on both sides."""

import mlx.core as mx
import numpy as np
import pytest

import refopt
from mlx_backend.manifolds import counterpart


def reference(spec, name, *arrays):
    return getattr(spec, name)(*arrays)


def backend(spec, name, *arrays):
    result = getattr(counterpart(spec), name)(*(mx.array(np.float32(a)) for a in arrays))
    return np.array(result, bool if name == "contains" else np.float64)


in_both = pytest.mark.parametrize("call", [reference, backend])


def stepped(package, rule, spec, x, gradient, steps, rate=0.1, **settings):
    """The point after some steps from x. `gradient` is a function of the point."""
    if package is refopt:
        optimizer = getattr(refopt, rule)(rate, manifold=spec, **settings)
        optimizer.check_start(x)
        state = optimizer.init(x)
        for _ in range(steps):
            x, state = optimizer.step(x, gradient(x), state)
        return x
    optimizer, x = getattr(package, rule)(rate, manifold=spec, **settings), mx.array(np.float32(x))
    for _ in range(steps):
        x = optimizer.apply_gradients(mx.array(np.float32(gradient(np.array(x, np.float64)))), x)
    return np.array(x, np.float64)


def assert_gradients_match(spec, name, arrays, directions, atol, wrap=lambda f: f):
    """The backend's gradient along the directions, beside the reference's central difference."""
    weights = np.random.default_rng(1).standard_normal(np.shape(reference(spec, name, *arrays)))
    method, count = getattr(counterpart(spec), name), len(arrays)
    loss = mx.grad(lambda *a: (method(*a) * mx.array(weights)).sum(), tuple(range(count)))
    gradients = wrap(loss)(*(mx.array(a) for a in arrays))
    got = sum(
        (np.array(g) * d).sum()
        for g, d in zip(gradients if count > 1 else [gradients], directions, strict=True)
    )
    ahead, behind = (
        reference(spec, name, *(a + h * d for a, d in zip(arrays, directions, strict=True)))
        for h in (1e-6, -1e-6)
    )
    assert got == pytest.approx(((ahead - behind) * weights).sum() / 2e-6, abs=atol), name
