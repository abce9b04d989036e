"""What docs/learn/adam.md says of its pictures, and the answers to its exercises."""

from dataclasses import replace

import numpy as np
from pytest import approx

import refopt
from docs.figures import adam as lesson
from docs.figures.rmsprop import moves


def test_adam_starts_gently_and_seldom_follows_the_noise():
    rmsprop, adam = lesson.noisy_moves(lesson.RMSPROP), lesson.noisy_moves(lesson.ADAM)
    assert (rmsprop[0], adam[0]) == approx((10, 1))
    assert ((rmsprop < 0).sum(), (adam < 0).sum()) == (60, 1)


def test_uncorrected_steps_are_too_long_by_the_derived_factor():
    steps, t = lesson.steady_moves(lesson.UNCORRECTED, 1000), np.arange(1, 1001)
    assert steps == approx((1 - 0.9**t) / np.sqrt(1 - 0.999**t))
    assert t[steps.argmax()] == 12
    assert (steps[0].round(1), steps.max().round(1), steps[-1].round(2)) == (3.2, 6.6, 1.26)
    assert lesson.steady_moves(lesson.ADAM, 100) == approx(1)


def test_only_coupled_decay_depends_on_the_size_of_the_gradients():
    assert lesson.decaying_weights(lesson.COUPLED)[-1] == approx([0.01, 0.83], abs=0.005)
    assert lesson.decaying_weights(lesson.DECOUPLED)[-1] == approx([0.37, 0.37], abs=0.005)


def test_the_scale_of_the_loss_does_not_matter():
    gradients = np.random.default_rng(0).normal(size=20)
    assert moves(lesson.ADAM, 1000 * gradients) == approx(moves(lesson.ADAM, gradients))


def test_a_count_that_starts_at_two_shortens_the_first_step():
    rule, x = refopt.Adam(1.0), np.zeros(1)
    assert rule.step(x, np.ones(1), replace(rule.init(x), step=1))[0] == approx(-0.74, abs=0.005)


def test_flipping_gradients_give_short_steps():
    gradients = np.tile([1.0, -1.0], 50)
    assert abs(moves(lesson.ADAM, gradients)[-1]) == approx(1 / 19, rel=1e-3)
    assert abs(moves(refopt.RMSprop(alpha=0.9), gradients)[-1]) == approx(1, rel=1e-3)


def test_the_half_life_of_a_weight_under_the_defaults():
    rule, x = refopt.AdamW(), np.ones(1)
    assert rule.step(x, np.zeros(1), rule.init(x))[0] ** 69_300 == approx(0.5, rel=1e-3)
