"""Walks each step's graph for what Metal lacks. It runs anywhere, so it runs no Metal."""

from contextlib import nullcontext
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim
from benchmarks.graph import as_on_a_gpu, kernels_and_bytes
from refopt.trees import flatten
from tests.mlx_backend.helpers import module
from tests.support import EUCLIDEAN, RIEMANNIAN, settings_for

CPU_ONLY = {"QRF", "SVD", "Inverse", "Cholesky", "LUF", "Eig", "Eigh"}
CURVED = [optim.Sphere(), optim.PoincareBall(), optim.Lorentz(), optim.Stiefel()]


def lacking_on_metal(function, *arrays):
    """Reading a value inside `function` raises, since the arrays are traced."""
    nodes, found = [], set()
    mx.export_function(nodes.append, function, *arrays)
    primitives = [node for node in nodes if node["type"] == "primitive"]
    assert primitives
    for node in primitives:
        dtypes = [array[2] for array in node["inputs"] + node["outputs"]]
        found |= {node["name"]} & CPU_ONLY | ({"float64"} if mx.float64 in dtypes else set())
        if node["name"].startswith("Scatter") and node["outputs"][0][2].size == 8:
            found.add("64-bit scatter")
    return found


def lacking_in_step(optimizer, x, sparse=False):
    def steps(x, indices):
        parameters = {"a": x, "b": x * 1}
        for _ in range(2):
            gradients = {"a": optim.RowGradient(indices, x[:2]) if sparse else x, "b": x}
            parameters = optimizer.apply_gradients(gradients, parameters)
        return list(flatten([parameters, optimizer.state]).values())

    return lacking_on_metal(steps, x, mx.array([0, 1], mx.int64))


@pytest.mark.parametrize("name", EUCLIDEAN)
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize("limit", ["max_grad_norm", "max_tensor_norm", "max_grad_value"])
def test_euclidean_steps(name, dtype, limit):
    optimizer = getattr(optim, name)(
        optim.cosine_decay(0.1, 9), **settings_for(name), **{limit: 1.0}
    )
    assert not lacking_in_step(
        optimizer, mx.ones((4, 2), dtype), sparse=optimizer.settings.rule.elementwise
    )


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_narrow_steps(state_dtype):
    assert not lacking_in_step(
        optim.AdamW(state_dtype=state_dtype, rounding="stochastic"), mx.ones((4, 2), mx.bfloat16)
    )


@pytest.mark.parametrize("manifold", CURVED, ids=str)
def test_riemannian_steps_and_maps(manifold):
    x = manifold.random((4, 2))
    for name in RIEMANNIAN:
        optimizer = getattr(optim, name)(
            **settings_for(name) | {"manifold": manifold, "stabilize": 3}
        )
        assert not lacking_in_step(optimizer, x, sparse=manifold.spec.POINT_AXES == 1)
    for function in (manifold.distance, manifold.exp, manifold.log):
        assert not lacking_on_metal(mx.grad(lambda a, b: function(a, b).sum()), x, x * 1)


def test_twiddles_and_rotary():
    w, rope = optim.butterfly.exact_twiddles(4), optim.RotaryEncoding(4, pairing="halves")
    for method in ("sgd", "adam", "diag_precond", "gauss_newton"):
        assert not lacking_in_step(optim.Twiddle(0.1, method, grad_clip=1.0), w)
    assert not lacking_on_metal(optim.butterfly.loss_gradient, w, w * 1, mx.ones((2, 4)))
    assert not lacking_on_metal(mx.grad(optim.butterfly.loss), w, w * 1, mx.ones((2, 4)))
    assert not lacking_on_metal(rope, mx.ones((2, 3, 4)), mx.array([1, 2]))


def test_the_walk_finds_the_named_exceptions():
    assert lacking_in_step(optim.RiemannianSGD(manifold=optim.Stiefel("qr")), mx.eye(2)) == {"QRF"}
    assert lacking_in_step(optim.RiemannianSGD(manifold=optim.SPD()), mx.eye(2)) == {"Eigh"}
    with mx.stream(mx.cpu):
        assert lacking_on_metal(lambda x: x.astype(mx.float64), mx.ones(1)) == {"float64"}


@pytest.mark.parametrize("name", ["SGD", "Lion"])
def test_only_a_cpu_gets_float64_scalars_for_a_large_step(name):
    optimizer, x = getattr(optim, name)(**settings_for(name)), mx.ones((300, 300))
    with as_on_a_gpu(optimizer):
        assert not lacking_in_step(optimizer, x)


def cost_per_tensor(name, dtype, setting=nullcontext, **limits):
    """Kernels, and bytes per element beyond those of the moments."""

    def cost(tensors):
        model = module(layers=[mx.ones((300, 300), dtype) for _ in range(tensors)])
        optimizer = getattr(optim, name)(**settings_for(name), **limits)
        gradients = {"layers": [x * 1 for x in model.layers]}
        state = [model.state, optimizer.to_device(mx.default_stream(mx.default_device())).state]
        with setting(optimizer):
            optimizer.update(model, gradients)
            mx.eval(state, gradients)
            update = partial(optimizer.update, model, gradients)
            kernels, moved = kernels_and_bytes(update, state, gradients)
        moments = len(optimizer.state["packs"]["p0"].keys() - {"residual"})
        return np.array([kernels, moved / 300**2 - 8 * moments * tensors])

    return ((cost(8) - cost(4)) / 4).tolist()


@pytest.mark.parametrize("name", EUCLIDEAN[:8])
def test_a_large_step_is_one_kernel_per_tensor_at_the_least_bytes(name):
    assert cost_per_tensor(name, mx.float32) == pytest.approx([1, 12], abs=0.01)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Lion"])
def test_on_a_gpu_so_is_a_bfloat16_step_and_clipping_adds_one_read(name):
    assert cost_per_tensor(name, mx.bfloat16, as_on_a_gpu) == pytest.approx([1, 10], abs=0.01)
    kernels, moved = cost_per_tensor(name, mx.bfloat16, as_on_a_gpu, max_grad_norm=1.0)
    # The fold, and the copy of its result. That is an eighth as long, and is folded in turn.
    assert kernels == 3 and 12 < moved < 15
