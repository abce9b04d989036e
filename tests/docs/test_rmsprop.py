"""What docs/learn/rmsprop.md says of its pictures, and the answers to its exercises."""

import numpy as np
from pytest import approx

import refopt
from docs.figures import rmsprop as lesson


def test_momentum_is_slow_in_the_canyon():
    flat, steep = lesson.canyon_path(lesson.MOMENTUM).T
    assert flat[-1] == approx(0.73, abs=0.005)
    assert steep[-10:].min() < -0.3 and steep[-10:].max() > 0.3


def test_rmsprop_takes_both_coordinates_along_one_curve():
    flat, steep = lesson.canyon_path(lesson.RMSPROP).T
    assert flat == approx(steep, abs=1e-6)
    assert abs(flat[47:]).max() < 0.01 < flat[46]


def test_the_sign_alone_goes_the_wrong_way_and_a_slow_divisor_does_not():
    gradients = np.tile([9.0, -1, -1, -1], 25)
    assert lesson.moves(refopt.RMSprop(alpha=0.0), gradients).mean() == approx(-0.5)
    assert lesson.moves(refopt.RMSprop(), gradients)[-20:].mean() > 0


def test_adagrad_never_recovers_from_the_drop_and_rmsprop_does():
    adagrad = lesson.moves(lesson.ADAGRAD, lesson.FALLING_GRADIENTS)
    assert adagrad[:100] == approx(1 / np.sqrt(np.arange(1, 101)))
    assert adagrad[100:] == approx(0.01, rel=0.01)
    rmsprop = lesson.moves(lesson.RMSPROP, lesson.FALLING_GRADIENTS)
    assert rmsprop[[99, 100, 169]] == approx([1, 0.1, 1], rel=0.06)


def test_the_first_step_is_ten_rates_long():
    assert lesson.moves(refopt.RMSprop(), np.array([[0.5, 70.0]]))[0] == approx(10)


def test_adagrad_needs_303_steps_to_travel_one():
    travelled = 0.03 * lesson.moves(lesson.ADAGRAD, np.ones(303)).cumsum()
    assert travelled[-2] < 1 <= travelled[-1]


def test_rmsprop_ends_by_jumping_half_a_rate_to_each_side():
    before, last = lesson.canyon_path(lesson.RMSPROP, 400)[-2:]
    assert abs(last) == approx(0.015, rel=1e-3) and before == approx(-last, rel=1e-3)


def test_a_gradient_far_below_eps_is_not_rescaled():
    assert lesson.moves(lesson.RMSPROP, np.full(60, 1e-10))[-1] == approx(0.01, rel=0.02)
