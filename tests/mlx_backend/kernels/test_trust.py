"""The self-check, the simulator and the cache of compiled kernels each notice what they must."""

import os
import subprocess
import sys
import warnings

import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim
import refopt
from conformance.checking import runner
from conformance.targets import open_targets
from mlx_backend.contract import reach
from mlx_backend.kernels import device, self_check
from mlx_backend.kernels.generator import body, expressions, program
from mlx_backend.kernels.launchers import compiler, cpu, gpu
from mlx_backend.kernels.launchers.launcher import KernelError
from tests.mlx_backend.helpers import DEVICES, on, snapshot


@pytest.fixture
def breaking():
    """Gives a way to break the generator. Nothing that it generates outlives the test."""
    caches = [program.traced, body.body_of, cpu.source_of, gpu._defined]
    caches += [self_check._tracing, self_check._fault, self_check._launch, self_check.warn_once]
    caches += [reach.reach_of, reach.reach, reach.can_be_given, reach._in_any_shape]
    for cache in caches:
        cache.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        yield patch
    for cache in caches:
        cache.cache_clear()


FAULTS = {
    "a wrong sign": lambda patch: patch.setitem(
        expressions.EXPRESSIONS, ("Subtract",), "{0} + {1}"
    ),
    "a small error": lambda patch: patch.setitem(
        expressions.EXPRESSIONS, ("Add",), "{0} + {1} * 1.001f"
    ),
    "no compiling": lambda patch: patch.setitem(
        expressions.EXPRESSIONS, ("Divide",), "{0} over {1}"
    ),
    "a lost last element": lambda patch: [
        patch.setattr(
            module,
            "body_of",
            lambda k: body.body_of(k).replace("size - first)", "size - first - 1)"),
        )
        for module in (cpu, gpu)
    ],
}


@pytest.mark.parametrize("name", ["cpu", "metal-simulator"])
@pytest.mark.parametrize("fault", FAULTS)
def test_training_goes_on_rightly_without_a_broken_kernel(breaking, name, fault):
    FAULTS[fault](breaking)
    parameters = {str(i): mx.random.normal((9 + 100 * i,)) for i in range(4)}
    expected, state = snapshot(parameters), refopt.OptimizerState()
    lenient = DEVICES[name]._replace(strict=False)
    with (
        on(name),
        device.acting_as(lenient),
        warnings.catch_warnings(record=True, action="always") as seen,
    ):
        optimizer = optim.AdamW(0.1)
        for _ in range(3):
            parameters = optimizer.apply_gradients(parameters, parameters)
            expected, state = optimizer.settings.step(expected, expected, state)
    assert optimizer.kernels == "graph"
    assert [warning.category for warning in seen] == [optim.KernelWarning]
    assert f"{name} kernel AdamW failed its self-check" in str(seen[0].message)
    for path, x in expected.items():
        np.testing.assert_allclose(parameters[path], x, atol=1e-5)


def test_a_trace_that_cannot_be_read_leaves_the_graph(breaking):
    breaking.setattr(mx, "export_function", lambda note, *_: note({"kind": "of a later MLX"}))
    with mx.stream(mx.cpu), pytest.warns(optim.KernelWarning, match="could not be generated"):
        assert optim.SGD(0.5).apply_gradients(mx.ones(1), mx.ones(1)).item() == 0.5


@pytest.mark.parametrize("name", ["cpu", "metal-simulator"])
def test_the_check_counts_a_broken_kernel_as_a_failure(breaking, name):
    FAULTS["a wrong sign"](breaking)
    (result,) = runner.check(
        open_targets("mlx_backend", name)[0], runner.select(["sgd/first-step"])
    )
    assert result.status == "failed" and "failed its self-check" in result.message


@pytest.mark.parametrize("manifold", ["PoincareBall", "Lorentz"])
@pytest.mark.parametrize(("curvature", "width"), [(1e-4, 2), (0.05, 200), (1e4, 33)])
def test_the_self_check_raises_no_false_alarm_on_extreme_manifolds(manifold, curvature, width):
    manifold = getattr(optim, manifold)(curvature)
    with on("metal-simulator"):
        optimizer, x = optim.RiemannianAdam(manifold=manifold), manifold.random((5, width))
        optimizer.apply_gradients(x, x)
    assert optimizer.kernels == "metal-simulator"


def simulated(source, inputs=1, threads=1):
    names = tuple(f"a{i}" for i in range(inputs))
    source = "const uint i = thread_position_in_grid.x;" + source
    kernel = device.SIMULATOR.define(gpu.Source("test", names, ("out",), source, "", True))
    arrays, grid = [mx.arange(32.0)] * inputs, {"grid": (threads, 1, 1), "threadgroup": (32, 1, 1)}
    return kernel(inputs=arrays, output_shapes=[(threads,)], output_dtypes=[mx.float32], **grid)[0]


def test_the_simulator_has_lanes_and_a_gpus_arithmetic():
    assert simulated("out[i] = simd_shuffle_xor(a0[i], 5);", threads=32).tolist() == [
        i ^ 5 for i in range(32)
    ]
    assert simulated("out[i] = a0[1] * 1e-30f * 1e-9f * 1e30f;").item() == 0
    assert np.float32(1e-30) * np.float32(1e-9) > 0  # the process itself flushes nothing
    error = simulated("out[i] = precise::exp(a0[1]);").item() - np.float32(np.e)
    assert abs(error) == 4 * np.spacing(np.float32(np.e))
    assert mx.isnan(simulated("")).item() and simulated("out[i] = a29[2];", inputs=30).item() == 2


@pytest.mark.parametrize(
    ("source", "inputs", "cause"),
    [
        ("out[i] = 1;", 31, "binds 32 buffers"),
        ("double a = 1; out[i] = a;", 1, "not_in_metal"),
        ("out[i + 1] = 1;", 1, "writes outside"),
        ("if (i % 2) out[i] = simd_shuffle_xor(a0[i], 1);", 1, "takes no part"),
    ],
)
def test_the_simulator_refuses_what_metal_would_get_wrong(source, inputs, cause):
    with pytest.raises(KernelError, match=cause):
        simulated(source, inputs, threads=32)


STEP = """
import mlx.core as mx, mlx_backend as optim
optimizer = optim.SGD(0.5).to_device(mx.cpu)
print(optimizer.apply_gradients(mx.ones(1), mx.ones(1)).item(), optimizer.kernels)
"""


def in_new_process(**environment):
    command, env = [sys.executable, "-W", "error", "-c", STEP], os.environ | environment
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_a_machine_without_a_compiler_runs_the_graph(tmp_path):
    assert in_new_process(PATH=str(tmp_path)) == "0.5 graph\n"


def test_kernels_are_kept_only_where_nobody_else_can_write(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler.platformdirs, "user_cache_path", lambda *_, **__: tmp_path / "own")
    build, folder = compiler.library.__wrapped__, tmp_path / "own" / "kernels"
    assert build('extern "C" int f() { return 1; }').f() == 1
    (kept,) = folder.iterdir()
    assert folder.stat().st_mode & 0o077 == 0
    kept.unlink(), kept.write_text("planted by another user"), folder.chmod(0o777)
    assert build('extern "C" int f() { return 1; }').f() == 1
    assert list(folder.iterdir()) == [kept]
