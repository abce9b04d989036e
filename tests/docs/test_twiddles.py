"""The claims of docs/learn/twiddles.md."""

import numpy as np
from pytest import approx

import refopt
from docs.figures import twiddles
from refopt import butterfly


def test_adam_unbalances_the_network_and_twiddle_does_not():
    adam, twiddle = map(twiddles.training, twiddles.RULES.values())
    (adam_losses, adam_conditions), (losses, conditions) = adam, twiddle
    assert adam_conditions.max() > 20 and adam_conditions[-1] > 2
    assert conditions == approx(1)
    assert losses[-1] < losses[0] / 50
    assert 0.5 < losses[-1] / adam_losses[-1] < 2


def test_exercise_1_the_diagram_computes_the_fourier_transform():
    values, after_each = np.array([1, 2, 3, 4], complex)[butterfly.bit_reversal(4)], []
    for _, p, q, w in twiddles.wiring(4):
        values[[p, q]] = values[p] + w * values[q], values[p] - w * values[q]
        after_each.append(values.copy())
    assert after_each[1] == approx([4, -2, 6, -2])
    assert values == approx([10, -2 + 2j, -2, -2 - 2j])
    assert values == approx(np.fft.fft([1, 2, 3, 4]))


def test_exercise_2_magnitudes_multiply_from_stage_to_stage():
    exact = butterfly.exact_twiddles(1024)
    assert exact.size == 2 * 5120
    first, last = abs(butterfly.transform(1.1 * exact, np.eye(1024)[[0, -1]]))
    assert last / first == approx(2.6, abs=0.01)
    assert twiddles.condition_number(1.1 * butterfly.exact_twiddles(16), 16) == approx(1.1**4)


def test_exercise_3_only_the_gradient_along_the_circle_counts():
    rule, w = refopt.Twiddle(0.1, "sgd", on_angles=True), np.array([0.0, 1.0])
    assert rule.step(w, np.array([0.0, 5.0]), rule.init(w))[0] == approx(w)
    turned = rule.step(w, np.array([2.0, 0.0]), rule.init(w))[0]
    assert np.angle(complex(*turned)) == approx(np.pi / 2 + 0.1 * 2)


def test_exercise_4_steps_along_the_tangent_spiral_outward():
    rule, w = refopt.Twiddle(0.05, "sgd", project=False), np.array([1.0, 0.0])
    for sign in (1, -1) * 500:
        w = rule.step(w, sign * np.array([-w[1], w[0]]), rule.init(w))[0]
    assert np.linalg.norm(w) == approx(3.5, abs=0.05)
