"""Stiefel, Grassmann and SPD on many random pairs, in whole runs, and under `mx.compile`."""

import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mlx_backend as optim
import refopt
from mlx_backend.manifolds import counterpart
from refopt.manifolds import stiefel_paths
from tests.mlx_backend.packages import assert_gradients_match, backend, stepped
from tests.support import RIEMANNIAN, settings_for

STIEFEL, GRASSMANN, SPD = refopt.Stiefel(), refopt.Grassmann(), refopt.SPD()
SHAPES = [(3, 1), (2, 2), (3, 2), (4, 2), (4, 4), (5, 3), (6, 5), (8, 8), (4, 10), (32, 8)]


def random_pairs(shape, count):
    x, y = STIEFEL.random((2, count, *shape), np.random.default_rng(0))
    if shape[0] == shape[1]:
        y[..., 0] *= np.linalg.det(x @ y)[:, None]
    return x, y


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_stiefels_log_reaches_every_random_point(shape):
    x, y = random_pairs(shape, 300)
    u = STIEFEL.log(x, y)
    assert_allclose(STIEFEL.exp(x, u), y, atol=1e-7)
    assert_allclose(STIEFEL.exp(x, backend(STIEFEL, "log", x, y)), y, atol=1e-5)
    if shape[0] == shape[1]:  # between rotations, the shortest path is known
        angles = np.angle(np.linalg.eigvals(x.mT @ y))
        assert_allclose(np.linalg.norm(u, axis=(1, 2)), np.linalg.norm(angles, axis=1), atol=1e-7)


@pytest.mark.parametrize("shape", [(3, 2), (4, 2), (5, 3), (6, 5)], ids=str)
def test_no_other_first_path_leads_to_a_shorter_geodesic(shape, monkeypatch):
    x, y = random_pairs(shape, 100)
    found, rng = STIEFEL.distance(x, y), np.random.default_rng(1)
    monkeypatch.setattr(stiefel_paths, "tie_breaker", lambda shape: 300 * rng.normal(size=shape))
    for _ in range(4):
        u = stiefel_paths.first_velocity(x, y, STIEFEL.project_tangent)
        arrives = abs(STIEFEL.exp(x, u) - y).max((1, 2)) < 1e-7
        assert arrives.mean() > 0.9
        assert (np.linalg.norm(u, axis=(1, 2)) > found - 1e-6)[arrives].all()


@pytest.mark.parametrize("rule", RIEMANNIAN)
@pytest.mark.parametrize("spec", [STIEFEL, refopt.Stiefel("qr"), GRASSMANN], ids=str)
def test_a_wide_factor_that_starts_at_zero_finds_the_leading_subspace(rule, spec):
    turn = STIEFEL.random((6, 6), np.random.default_rng(0))
    covariance = turn * [3, 2.5, 1, 0.5, 0.2, 0] @ turn.T
    settings = {"stabilize": 7} | ({"momentum": 0.5} if rule == "RiemannianSGD" else {})
    start, rate = spec.project(np.zeros((2, 6))), 0.5 if rule == "RiemannianAdagrad" else 0.05
    for package in (refopt, optim):
        x = stepped(package, rule, spec, start, lambda x: -x @ covariance, 300, rate, **settings)
        assert spec.contains(x) and GRASSMANN.distance(x, turn[:, :2].T) < 1e-3


@pytest.mark.parametrize("rule", RIEMANNIAN)
@pytest.mark.parametrize("spec", [GRASSMANN, SPD], ids=str)
def test_a_compiled_run_resumes_to_the_bit(rule, spec, tmp_path):
    manifold = counterpart(spec)
    x, goal = manifold.random((2, 3, 3) if spec is SPD else (2, 2, 5), mx.random.key(0))

    def started(weights, load=False):
        optimizer = getattr(optim, rule)(0.02, **settings_for(rule) | {"manifold": manifold})
        optimizer.load(tmp_path / "run.cbor", weights) if load else optimizer.init(weights)

        def step(weights):
            gradients = mx.grad(lambda w: manifold.distance(w["x"], goal) ** 2)(weights)
            return optimizer.apply_gradients(gradients, weights)

        return optimizer, mx.compile(step, optimizer.state, optimizer.state)

    optimizer, step = started(weights := {"x": x})
    optimizer.save(tmp_path / "run.cbor", weights := step(step(weights)))
    _, resumed = started(loaded := {"x": x}, load=True)
    end = step(weights)["x"]
    assert mx.array_equal(resumed(loaded)["x"], end)
    assert manifold.distance(end, goal) < manifold.distance(x, goal) - 0.02


@pytest.mark.parametrize("spec", [STIEFEL, GRASSMANN, SPD], ids=str)
def test_gradients_under_compile(spec):
    rng, shape = np.random.default_rng(0), (3, 3) if spec is SPD else (5, 2)
    x = np.eye(*shape)
    y = 2 * x if spec is SPD else spec.exp(x, np.eye(5, 2, -2))
    directions = [spec.project_tangent(point, rng.standard_normal(shape)) for point in (x, y)]
    for name in ("distance", "log", *(["exp", "retract"] if spec is SPD else [])):
        assert_gradients_match(spec, name, [x, y], directions, 1e-4, mx.compile)


def test_compiling_equal_decompositions_and_differentiating_a_compiled_map():
    spd, qr, x = optim.SPD(0.1, 9), optim.Stiefel("qr"), mx.array([[2.0, 1], [1, 3]])

    def loss(x):
        maps = (spd.log, spd.exp, spd.retract)
        return sum(method(x, 2 * x).sum() + method(x, 2 * x).sum() for method in maps)

    assert_allclose(mx.grad(mx.compile(loss))(x), mx.grad(loss)(x), rtol=1e-4)
    twice = mx.compile(lambda x: qr.retract(x, x) + qr.retract(x, x))(x)
    assert_allclose(twice, 2 * qr.retract(x, x), atol=1e-6)


@pytest.mark.parametrize("size", [1e-20, 1e20])
@pytest.mark.parametrize("rule", RIEMANNIAN)
def test_a_covariance_is_fitted_at_any_scale(rule, size):
    goal = size * SPD.random((3, 3), np.random.default_rng(0))

    def gradient(x):
        return np.linalg.inv(x) @ (x - goal) @ np.linalg.inv(x)

    rate = 0.5 if rule == "RiemannianAdagrad" else 0.05
    assert (
        SPD.distance(stepped(optim, rule, SPD, size * np.eye(3), gradient, 400, rate), goal) < 1e-3
    )


@pytest.mark.parametrize("n", [2, 16, 64])
@pytest.mark.parametrize("rule", RIEMANNIAN)
def test_a_loss_that_flattens_a_point_for_ever_leaves_it_definite(rule, n):
    spread = np.random.default_rng(0).standard_normal((n, n // 2))

    def gradient(x):
        return spread @ np.linalg.inv(spread.T @ x @ spread) @ spread.T

    settings = {"momentum": 0.9} if rule == "RiemannianSGD" else {}
    assert SPD.contains(stepped(optim, rule, SPD, np.eye(n), gradient, 500, 0.5, **settings))


@pytest.mark.parametrize("rule", RIEMANNIAN)
def test_a_condition_beyond_float32_does_not_let_a_point_turn_indefinite(rule):
    spec, rng = refopt.SPD(max_condition=1e12), np.random.default_rng(0)
    start = np.stack([np.eye(32)] * 4)
    end = stepped(optim, rule, spec, start, lambda x: rng.standard_normal(x.shape), 60, rate=10)
    assert spec.contains(end).all()
