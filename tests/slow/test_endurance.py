import os
import random
import subprocess
import sys
import time

import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim
import refopt
from examples import embed_hierarchy, learn_fft
from mlx_backend.manifolds import counterpart
from tests.support import MANIFOLDS

SAVER = """
import itertools, sys, numpy, refopt
for step in itertools.count():
    refopt.save(sys.argv[1], refopt.LionState(step, exp_avg=numpy.full(500_000, step, "f")))
    print(flush=True)
"""


def test_a_killed_save_leaves_a_whole_file(tmp_path):
    rng, interrupted = random.Random(0), 0
    for _ in range(100):
        with subprocess.Popen(
            [sys.executable, "-c", SAVER, tmp_path / "a"], stdout=subprocess.PIPE
        ) as saver:
            saver.stdout.readline()
            time.sleep(rng.uniform(0, 0.02))
            saver.kill()
        state = refopt.load(tmp_path / "a")
        assert np.all(state.exp_avg == state.step)
        for partial in tmp_path.glob(".*.partial"):
            interrupted += 1
            partial.unlink()
    assert interrupted > 10


@pytest.mark.parametrize(("spec", "shape"), [*MANIFOLDS, (refopt.Stiefel(), (4, 4))], ids=str)
@pytest.mark.parametrize("rule", ["RiemannianAdam", "RiemannianSGD"])
def test_thousands_of_steps_stay_on_the_manifold(spec, shape, rule):
    """Four rates, each under random gradients and under a loss that pushes outward for ever."""
    shape = (50, 5) if isinstance(spec, refopt.Lorentz) else shape  # its worst steps are rare
    rates, manifold = [1e-3, 0.1, 1, 10], counterpart(spec)
    settings = {"momentum": 0.9} if rule == "RiemannianSGD" else {}
    groups = [optim.Group(f"{i}.*", lr_scale=rate) for i, rate in enumerate(rates)]
    optimizer = getattr(optim, rule)(1.0, manifold=manifold, groups=groups, **settings)
    mx.random.seed(0)
    points = [[manifold.random(shape) for _ in range(2)] for _ in rates]
    # A step on matrices takes ten times as long as one on vectors.
    for _ in range(10_000 if spec.POINT_AXES < 2 or os.environ.get("THOROUGH") else 2_000):
        noise = mx.random.normal(shape)
        points = optimizer.apply_gradients([[noise, -pair[1]] for pair in points], points)
        mx.eval(points, optimizer.state)
    points = np.array(points, np.float64)
    assert np.isfinite(points).all() and spec.contains(points).all()
    if isinstance(spec, refopt.Stiefel):
        assert abs(points.mT @ points - np.eye(shape[-1])).max() < 1e-5


@pytest.mark.parametrize("n", [16, 256])
def test_adam_on_angles_learns_the_fft_back(n):
    losses, drift = learn_fft.learn("adam", n, 2000)
    assert losses[0] / losses[-1] > 1e5 and drift < 1e-6


def test_the_mammals_reach_the_published_figures(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["embed_hierarchy"])
    embed_hierarchy.main()
    words = capsys.readouterr().out.split("MAP")[1].replace(",", "").split()
    assert float(words[0]) >= 0.927 and float(words[3]) <= 1.26
