"""Muon's coefficients are data, and its norm holds for any length and magnitude."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim
import refopt
from mlx_backend.kernels.counting import cost_of_step

RNG = np.random.default_rng(0)
G = RNG.standard_normal((3, 5), "f")
CUBIC, QUINTIC = (1.5, -0.5, 0.0), (1.875, -1.25, 0.375)


def moved(optimizer, g):
    return np.array(optimizer.apply_gradients(mx.array(g), mx.zeros(g.shape)))


def expected(g, **settings):
    rule, x = refopt.Muon(1.0, **settings), np.zeros(g.shape)
    return rule.step(x, g, rule.init(x))[0]


def test_the_cubic_iteration_converges_to_the_nearest_orthogonal_matrix():
    u, _, vt = np.linalg.svd(G.astype(float), full_matrices=False)
    settings = {"ns_coefficients": CUBIC, "ns_steps": 20}
    np.testing.assert_allclose(expected(G, **settings), -u @ vt, atol=1e-12)
    np.testing.assert_allclose(moved(optim.Muon(1.0, **settings), G), -u @ vt, atol=1e-6)


def test_new_coefficients_take_effect_without_a_new_trace():
    optimizer, traces = optim.Muon(1.0, momentum=0.0), []
    optimizer.init(mx.zeros(G.shape))

    def step(g):
        traces.append(g)
        return optimizer.apply_gradients(g, mx.zeros(G.shape))

    step = mx.compile(step, inputs=optimizer.state, outputs=optimizer.state)
    for given, plain in ((CUBIC, CUBIC), (mx.array(QUINTIC), QUINTIC), (list(CUBIC), CUBIC)):
        optimizer.ns_coefficients = given
        wanted = expected(G, momentum=0.0, ns_coefficients=plain)
        np.testing.assert_allclose(step(mx.array(G)), wanted, atol=1e-6)
    assert len(traces) == 1


def test_a_coefficient_follows_a_schedule_in_a_group():
    group = optim.Group("*", ns_coefficients=(lambda step: 1.5 - step / 4, -0.5, 0.0))
    optimizer = optim.Muon(1.0, momentum=0.0, groups=[group])
    for a in (1.5, 1.25):
        wanted = expected(G, momentum=0.0, ns_coefficients=(a, -0.5, 0.0))
        np.testing.assert_allclose(moved(optimizer, G), wanted, atol=1e-6)


@pytest.mark.parametrize("kind", [refopt.Muon, optim.Muon])
@pytest.mark.parametrize("bad", [(1.0, 2.0), (1.0, 2.0, np.nan), (-np.inf, 0.0, 0.0)], ids=str)
def test_coefficients_are_three_finite_numbers(kind, bad):
    with pytest.raises(ValueError, match="ns_coefficients"):
        kind(ns_coefficients=bad)


@pytest.mark.parametrize("shape", [(1, 4_000_037), (2_000_003, 2)], ids=str)
def test_the_norm_of_a_long_matrix_keeps_its_digits(shape):
    g = RNG.uniform(0.5, 1, shape).astype("f")
    got = moved(optim.Muon(1.0, ns_steps=0), g)
    np.testing.assert_allclose(got, expected(g, ns_steps=0), rtol=2e-6)


@pytest.mark.parametrize("shape", [(2, 1_000_003), (1_000_003, 2), (3, 20_480)], ids=str)
def test_so_do_the_products_of_a_batch_of_long_matrices(shape):
    gs = [RNG.uniform(-1, 1, shape).astype("f") for _ in range(2)]
    got = optim.Muon(1.0).apply_gradients(list(map(mx.array, gs)), [mx.zeros(shape)] * 2)
    for step, wanted in zip(got, map(expected, gs), strict=True):
        assert np.linalg.norm(np.array(step) - wanted) < 1e-5 * np.linalg.norm(wanted)


@pytest.mark.parametrize("size", [1e-25, 1e25, 1e38])
@pytest.mark.parametrize("eps_as_floor", [True, False])
def test_squares_beyond_the_range_of_float32_do_no_harm(size, eps_as_floor):
    settings = {"eps": 1e-35, "eps_as_floor": eps_as_floor, "momentum": 0.0, "ns_steps": 1}
    g = (size * RNG.uniform(-1, 1, (8, 16))).astype("f")
    got = moved(optim.Muon(1.0, **settings), g)
    np.testing.assert_allclose(got, expected(g, **settings), atol=1e-6)


@pytest.mark.parametrize("eps_as_floor", [True, False])
@pytest.mark.parametrize("shape", [(3, 5), (2, 20_001)], ids=str)
def test_a_zero_gradient_is_a_zero_step_when_eps_reaches_zero(shape, eps_as_floor):
    optimizer = optim.Muon(1.0, eps=optim.linear_schedule(0.5, 0, 1), eps_as_floor=eps_as_floor)
    assert not any(moved(optimizer, np.zeros(shape, "f")).any() for _ in range(3))


def test_an_iteration_is_three_products_and_one_pass_over_the_gram_matrix():
    few, more = (cost_of_step(optim.Muon(ns_steps=n), [mx.ones((8, 16))]) for n in (2, 3))
    # The pass is a product and a sum, which are counted before they are fused.
    assert more.dispatches - few.dispatches == 3 + 2
