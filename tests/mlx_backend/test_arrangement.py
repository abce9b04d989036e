"""Packs, lanes, pieces and kernel boundaries are there for speed, and must change no value."""

import threading
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim
from benchmarks.graph import as_on_a_gpu
from mlx_backend.engine import cpu
from mlx_backend.state.convert import to_numpy
from refopt.trees import flatten
from tests.mlx_backend.helpers import module


def run(optimizer, parameters):
    """The bits of every parameter and of its state, after three steps."""
    for _ in range(3):
        gradients = {path: mx.sin(50 * x) for path, x in parameters.items()}
        parameters = optimizer.apply_gradients(gradients, parameters)
    states = optimizer.checkpoint().state.parameters
    return {
        path: [
            to_numpy(x).tobytes(),
            *(np.asarray(a).tobytes() for a in flatten(states[path].into_item()).values()),
        ]
        for path, x in parameters.items()
    }


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize(
    "make",
    [lambda: optim.SGD(0.01, 0.9), lambda: optim.AdamW(0.01, max_grad_norm=1.0)],
    ids=["SGD", "clipped AdamW"],
)
def test_a_cpu_gets_the_bits_of_the_graph_for_a_gpu(make, dtype):
    parameters = {str(i): mx.random.normal((70_001 + i,)).astype(dtype) for i in range(5)}
    with as_on_a_gpu(optimizer := make()):
        expected = run(optimizer, parameters)
    assert run(make(), parameters) == expected


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_a_packed_parameter_steps_as_it_would_alone(dtype):
    shapes = [(2, 3)] * 9 + [()] * 8 + [(n,) for n in range(1, 10)]
    parameters = {str(i): mx.random.normal(s).astype(dtype) for i, s in enumerate(shapes)}
    together = run(optimizer := optim.AdamW(0.01), parameters)
    assert len(optimizer.state["packs"]) == 3
    for path, x in parameters.items():
        assert run(optim.AdamW(0.01), {path: x})[path] == together[path]


@pytest.mark.parametrize("manifold", [optim.PoincareBall(), optim.Sphere()], ids=str)
def test_a_table_in_pieces_steps_as_a_whole_one(manifold, monkeypatch):
    streams = [mx.cpu, *(mx.new_thread_local_stream(mx.cpu) for _ in range(2))]
    monkeypatch.setattr(cpu, "_streams", lambda: streams)
    table = {"table": manifold.random((12_301, 32))}
    first, second = (
        optim.RiemannianAdam(0.01, manifold=manifold, max_grad_norm=1.0) for _ in range(2)
    )
    whole = run(first.to_device(mx.default_stream(mx.cpu)), table)
    assert run(second.to_device(mx.cpu), table) == whole


def test_later_lanes_get_the_same_scalars(monkeypatch):
    parameters = {str(i): mx.random.normal((2, i + 1)) for i in range(9)}
    expected = run(optim.AdamW(0.01, max_grad_norm=1.0), parameters)
    monkeypatch.setattr(cpu, "LONGEST_LANE", 2)
    assert run(optim.AdamW(0.01, max_grad_norm=1.0), parameters) == expected


def test_many_large_tensors_trace_on_a_small_stack():
    parameters = {f"{i:03}": mx.ones(1 << 21) for i in reversed(range(300))}
    results = []

    def trace():
        optimizer = optim.SGD(0.1, 0.9).to_device(mx.default_stream(mx.cpu))
        results.append(optimizer.apply_gradients(parameters, parameters))

    usual = threading.stack_size(1 << 21)
    (thread := threading.Thread(target=trace)).start()
    threading.stack_size(usual)
    thread.join()
    assert list(results[0]) == list(parameters)


@pytest.mark.parametrize("limit", ["max_grad_norm", "max_tensor_norm"])
@pytest.mark.parametrize("size", [40, 64, 100_001])
def test_one_array_can_be_the_gradient_of_two_parameters_in_a_compiled_step(limit, size):
    optimizer, parameters = optim.SGD(1.0, **{limit: 1.0}), [mx.zeros(size), mx.zeros(size)]
    optimizer.init(parameters)

    def step(parameters, g):
        return optimizer.apply_gradients([2 * g] * 2, parameters)

    new = mx.compile(step, optimizer.state, optimizer.state)(parameters, mx.ones(size))
    together = 2 if limit == "max_grad_norm" else 1
    np.testing.assert_allclose(new, np.full((2, size), -((together * size) ** -0.5)), rtol=1e-6)


def test_a_large_step_can_be_differentiated_mapped_and_exported(tmp_path):
    def total(g):
        new = optim.SGD(0.5, 0.9).apply_gradients([g, 2 * g, g, g], [mx.zeros(70_000)] * 4)
        return sum(x[0] for x in new)

    g = mx.ones(70_000)
    assert mx.grad(total)(g)[0].item() == mx.jvp(total, [g], [g])[1][0].item() == -2.5
    assert mx.vmap(total)(mx.stack([g, 2 * g])).tolist() == [-2.5, -5]
    mx.export_function(str(tmp_path / "step.mlxfn"), total, g)
    assert mx.import_function(str(tmp_path / "step.mlxfn"))(g)[0].item() == -2.5


def test_update_goes_through_what_a_subclass_overrides():
    class Halving(optim.SGD):
        def apply_gradients(self, gradients, parameters):
            return super().apply_gradients({"w": gradients["w"] / 2}, parameters)

    class Positive(type(module())):
        def update(self, parameters, strict=True):
            return super().update({"w": mx.abs(parameters["w"])}, strict)

    plain, positive = module(w=mx.zeros(())), Positive()
    positive.w = mx.zeros(())
    Halving(1.0).update(plain, {"w": mx.ones(())})
    optim.SGD(1.0).update(positive, {"w": mx.ones(())})
    assert (plain.w.item(), positive.w.item()) == (-0.5, 1)
    with mock.patch.object(optimizer := optim.SGD(1.0), "apply_gradients", lambda g, _: g):
        optimizer.update(plain, {"w": mx.array(7.0)})
    assert plain.w.item() == 7
