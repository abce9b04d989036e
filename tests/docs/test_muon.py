"""The claims of docs/learn/muon.md."""

import numpy as np
from pytest import approx

import refopt
from docs.figures import muon

SGD, ADAM, MUON = muon.RULES.values()
G = np.array([[2.0, 1.0], [1.0, 2.0]])


def first_step(rule, g):
    x = np.zeros_like(g)
    return rule.step(x, g, rule.init(x))[0]


def test_only_muon_moves_the_weak_directions():
    assert muon.first_step_spectrum(SGD)[-1] == approx(0.003)
    assert muon.first_step_spectrum(ADAM)[-4:].max() < 0.1
    assert muon.first_step_spectrum(MUON)[-1] > 0.6


def test_five_iterations_reach_a_band_and_only_scale_tiny_values():
    results = muon.iterated(np.geomspace(0.002, 1, 500), refopt.Muon())
    assert 0.68 < results.min() < 0.69 and 1.2 < results.max() < 1.21
    assert muon.iterated([0, 1e-5, 1e-4], refopt.Muon()) == approx([0, 485e-5, 485e-4], rel=0.01)


def test_muon_arrives_first_and_is_then_overtaken():
    sgd, adam, ours = (muon.worst_errors(rule, muon.STEPS) for rule in (SGD, ADAM, MUON))
    assert [np.argmax(errors < 0.15) for errors in (ours, sgd, adam)] == [11, 39, 87]
    assert ours[11:].min() > 0.02
    assert max(sgd[-1], adam[-1]) < ours[-20:].mean()


def test_shampoo_without_averages_steps_along_the_orthogonalized_gradient():
    g = np.random.default_rng(0).standard_normal((3, 3))
    left, _, right = np.linalg.svd(g)
    rule = refopt.Shampoo(1.0, beta1=0.0, beta2=0.0, graft=False, damping=0.0)
    assert first_step(rule, g) == approx(-left @ right)


def test_exercise_1_adam_drops_a_direction():
    assert np.linalg.svdvals(first_step(refopt.Adam(1.0), G)) == approx([2, 0], abs=1e-6)


def test_exercise_2_the_scale_of_the_loss_does_not_matter():
    assert first_step(MUON, 1000 * G) == approx(first_step(MUON, G))


def test_exercise_3_more_iterations_do_not_converge():
    assert muon.iterated([1.0], refopt.Muon(ns_steps=1)) == approx([0.701])
    results = muon.iterated(np.geomspace(1e-4, 1, 100), refopt.Muon(ns_steps=20))
    assert 0.68 < results.min() < 0.7 and 1.12 < results.max() < 1.14


def test_exercise_4_the_classic_polynomial_needs_three_times_the_iterations():
    def iterations(**settings):
        rules = (refopt.Muon(ns_steps=count, **settings) for count in range(30))
        return next(rule.ns_steps for rule in rules if muon.iterated([0.002], rule)[0] > 0.68)

    assert (iterations(ns_coefficients=(1.5, -0.5, 0.0)), iterations()) == (15, 5)


def test_exercise_5_sizes_of_the_state():
    x = np.zeros((1000, 1000))
    states = (vars(rule.init(x)).values() for rule in (ADAM, MUON, refopt.Adafactor()))
    sizes = [sum(field.size for field in state if np.ndim(field)) for state in states]
    assert sizes == [2_000_000, 1_000_000, 2_000]
