"""A load needs little memory, and Ctrl-C leaves it done or not done."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim
from mlx_backend.kernels.dtypes import from_file, from_numpy, to_numpy
from refopt import storage
from refopt.arrays import dtype_named
from tests.mlx_backend import peaks
from tests.mlx_backend.helpers import interrupted, module, ones_for
from tests.support import same_bits

BACKEND = str(Path(optim.__file__).parent)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", peaks.SHAPES)
def test_loading_needs_no_more_memory_than_training_and_a_tenth(tmp_path, name):
    command = [sys.executable, "-m", peaks.__name__, tmp_path / "run", name]
    trained, fresh = (json.loads(subprocess.check_output(command)) for _ in range(2))
    (tmp_path / "run").unlink()
    for measure, training in trained["training"].items():
        assert max(trained["loading"][measure], fresh["loading"][measure]) <= 1.1 * training


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "int8"])
@pytest.mark.parametrize("wide", [False, True])
def test_a_large_array_is_copied_whole(dtype, wide):
    array = np.resize(np.arange(101).astype(dtype_named(dtype)), (3001, 3001))
    assert same_bits(to_numpy(from_file(array, wide)), to_numpy(from_numpy(array, wide)))


@pytest.mark.parametrize(
    ("saved", "own"), [("bfloat16", None), ("int8", None), (None, "bfloat16"), (None, "int8")]
)
def test_a_large_state_is_converted_whole(saved, own):
    powers = mx.array(np.resize([0.5, -1.0, 2.0, 4.0, -8.0], (601, 1001)), mx.bfloat16)
    first, second = (optim.Adam(betas=(0.5, 0.75), state_dtype=kind) for kind in (saved, own))
    first.apply_gradients(powers, mx.ones_like(powers))
    second.restore(first.checkpoint(), keep_hyperparameters=True)
    before, after = (o.checkpoint().state.parameters[""] for o in (first, second))
    g = to_numpy(powers).astype(float)
    assert np.array_equal(storage.decode(after.exp_avg), g / 2)
    assert np.array_equal(storage.decode(after.exp_avg_sq), g * g / 4)
    assert same_bits(after.residual, before.residual) and after.residual.any()


def single(rate):
    return optim.Adam(rate)


def multi(rate):
    return optim.MultiOptimizer([optim.SGD(rate, 0.9), single(rate)], [lambda path, _: path == "a"])


@pytest.mark.filterwarnings("ignore:the saved hyperparameters")
@pytest.mark.parametrize(("build", "error"), [(single, SystemExit), (multi, KeyboardInterrupt)])
@pytest.mark.slow
def test_an_interrupt_at_any_line_leaves_a_load_done_or_not_done(tmp_path, build, error):
    runs = []
    for steps in (1, 2):
        mx.random.seed(steps)
        optimizer, model = build(steps / 8), module(a=mx.ones(2), b=mx.ones(3))
        for _ in range(steps):
            optimizer.update(model, ones_for(model))
        optimizer.save(tmp_path / str(steps), model)
        runs.append(optimizer.checkpoint(model))
    (new, old), outcomes = runs, []
    for line in itertools.count():
        (optimizer := build(2 / 8)).restore(old, model)
        if not interrupted(lambda: optimizer.load(tmp_path / "1", model), line, error, BACKEND):
            break
        outcomes.append(same_bits(now := optimizer.checkpoint(model), new))
        assert outcomes[-1] or same_bits(now, old), line
    assert set(outcomes) == {False, True} and same_bits(optimizer.checkpoint(model), new)
