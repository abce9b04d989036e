"""What docs/learn/gradient-descent.md says of its pictures, and the answers to its exercises."""

import numpy as np
import pytest
from pytest import approx

import refopt
from docs.figures import gradient_descent as lesson


def on_quadratic(rate, curvatures, steps):
    h = np.array(curvatures, float)
    return lesson.trajectory(refopt.SGD(rate), np.ones_like(h), lambda x, t: h * x, steps)


def test_the_three_rates_on_the_parabola_have_the_stated_factors():
    for rate, factor in zip(lesson.PARABOLA_RATES, (0.8, -0.7, -1.1), strict=True):
        assert lesson.parabola_path(rate) == approx(factor ** np.arange(7))


def test_the_three_rates_in_the_valley_creep_zigzag_and_diverge():
    slow, zigzag, diverging = (lesson.valley_path(refopt.SGD(r)) for r in lesson.VALLEY_RATES)
    assert slow[-1, 0] < lesson.START[0] / 2 and (slow[:, 1] > 0).all()
    assert (zigzag[1:, 1] * zigzag[:-1, 1] < 0).all()
    assert np.linalg.norm(zigzag[-1]) == approx(1.4, abs=0.05)
    assert (np.diff(abs(diverging[:, 1])) > 0).all()


@pytest.mark.parametrize(("kappa", "steps"), [(25, 87), (100, 346)])
def test_the_best_rate_and_its_steps_to_a_thousandth(kappa, steps):
    best = 2 / (1 + kappa)
    errors = abs(on_quadratic(best, [1, kappa], steps)).max(axis=1)
    assert errors[-1] <= 1e-3 < errors[-2]
    for rate in (0.99 * best, 1.01 * best):
        assert abs(on_quadratic(rate, [1, kappa], 20)[-1]).max() > errors[20]


def test_noise_leaves_the_derived_variance():
    rate, h, sigma, random = 0.3, 2.0, 1.5, np.random.default_rng(0)
    path = lesson.trajectory(
        refopt.SGD(rate), np.zeros(5000), lambda x, t: h * x + random.normal(0, sigma, 5000), 15
    )
    assert path[-1].var() == approx(rate * sigma**2 / (h * (2 - rate * h)), rel=0.06)


def test_a_curvature_of_ten_is_stable_below_a_fifth():
    assert on_quadratic(0.1, [10], 1)[-1] == approx(0)
    assert abs(on_quadratic(0.199, [10], 9)[-1]) < 1 < abs(on_quadratic(0.201, [10], 9)[-1])


def test_the_loss_levels_off_at_the_limit_of_stability():
    end = lesson.valley_path(refopt.SGD(0.08), 150)[-1]
    assert lesson.VALLEY @ end**2 / 2 == approx(12.5)


def test_other_units_make_the_valley_round():
    assert on_quadratic(1.0, lesson.VALLEY / np.array([1, 5]) ** 2, 1)[-1] == approx(0)
