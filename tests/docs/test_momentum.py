"""What docs/learn/momentum.md says of its pictures, and the answers to its exercises."""

import numpy as np
import pytest
from pytest import approx

import refopt
from docs.figures import momentum as lesson
from docs.figures.gradient_descent import VALLEY, trajectory, valley_path
from docs.figures.rmsprop import moves


def crossings(path):
    sides = np.sign(path[abs(path[:, 1]) > 1e-12, 1])
    return np.count_nonzero(np.diff(sides))


def test_momentum_crosses_the_floor_less_often_and_gets_closer():
    plain, heavy = valley_path(lesson.PLAIN), valley_path(lesson.WITH_MOMENTUM)
    assert (crossings(plain), crossings(heavy)) == (25, 9)
    assert np.linalg.norm([plain[-1], heavy[-1]], axis=1) == approx([1.4, 0.23], rel=0.02)
    assert lesson.shrink_factors(lesson.WITH_MOMENTUM, VALLEY) == approx(0.8)


def test_steady_gradients_add_up_and_flipping_ones_cancel():
    gradients = np.array([[1.0, (-1) ** t] for t in range(100)])
    assert abs(moves(refopt.SGD(0.1, 0.9), gradients)[-1]) == approx([10, 0.53], abs=0.005)


def test_a_step_is_the_derived_matrix():
    rate, beta, h = 0.1, 0.7, 3.0
    (matrix,) = lesson.step_matrices(refopt.SGD(rate, beta), np.array([h]))
    assert matrix == approx(np.array([[1 - rate * h, -rate * beta], [h, beta]]))


def test_the_factor_is_level_over_the_range_and_only_there():
    inside, outside = np.linspace(1, 25, 49), np.array([0.9, 25.1])
    assert lesson.shrink_factors(lesson.BEST_MOMENTUM, inside) == approx(2 / 3)
    assert (lesson.shrink_factors(lesson.BEST_MOMENTUM, outside) > 0.7).all()
    plain = lesson.shrink_factors(lesson.BEST_PLAIN, np.array([1.0, 13.0, 25.0]))
    assert plain == approx([12 / 13, 0, 12 / 13])


def test_no_other_settings_have_a_better_factor():
    rates = np.linspace(0.001, 0.16, 400)
    for beta in np.linspace(0.05, 0.95, 19):
        rule = refopt.SGD(1.0, beta)  # the factor depends on the rate only through rate · h
        flat, steep = (lesson.shrink_factors(rule, rates * h) for h in VALLEY)
        assert np.maximum(flat, steep).min() > 2 / 3


def test_the_fastest_run_takes_23_steps_and_is_not_calm():
    rules = (lesson.BEST_PLAIN, lesson.BEST_MOMENTUM)
    assert [np.argmax(lesson.distances(rule) < 1e-3) for rule in rules] == [87, 23]
    path = valley_path(lesson.BEST_MOMENTUM)
    assert crossings(path) == 25 and 1.9 < abs(path[:, 1]).max() < 2


@pytest.mark.parametrize(("rate", "beta"), [(0.1, 0.9), (0.01, 0.99)])
def test_the_final_speeds_are_equal(rate, beta):
    path = trajectory(refopt.SGD(rate, beta), [0.0], lambda x, t: np.ones(1), 500)
    assert path[-2] - path[-1] == approx(1, abs=0.01)


def test_the_best_factor_for_a_condition_number_of_361():
    assert lesson.shrink_factors(refopt.SGD(0.01, 0.81), np.array([1.0, 361.0])) == approx(0.9)


def test_the_limit_of_stability():
    curvatures = 2 * (1 + 0.9) / 0.1 * np.array([0.999, 1.001])
    below, above = lesson.shrink_factors(refopt.SGD(0.1, 0.9), curvatures)
    assert below < 1 < above


def test_too_much_momentum_is_slow():
    is_close = lesson.distances(refopt.SGD(0.04, 0.99), 1450) < 1e-3
    assert 8 * 87 < np.argmax(is_close) < 1300
    assert not is_close[1300:1350].all() and is_close[1400:].all()
