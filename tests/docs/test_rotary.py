"""The claims of docs/learn/rotary.md."""

import numpy as np
from pytest import approx

import refopt
from docs.figures import rotary


def test_only_rotation_gives_one_score_for_each_distance():
    by_adding, by_rotating = np.stack([rotary.scores(d) for d in rotary.DISTANCES], axis=1)
    assert np.ptp(by_adding, axis=1).min() > 20
    assert np.ptp(by_rotating, axis=1).max() < 1e-12
    assert np.diff(np.sort(by_rotating[:, 0])).min() > 0.5
    assert by_rotating[0, 0] == approx(-8.5, abs=0.05)


def test_rounded_angles_spoil_the_score_far_into_a_text():
    errors = np.array([list(rotary.score_errors(p).values()) for p in rotary.FAR_POSITIONS])
    (bfloat16, float32, exact), positions = errors.T, rotary.FAR_POSITIONS
    assert bfloat16[positions < 256].max() < 1e-12 and bfloat16[positions >= 256].min() > 1
    assert (float32 / positions)[positions > 1000] == approx(1e-7, rel=0.6)
    assert exact.max() < 1e-8


def test_exercise_1_cosine_and_sine_of_the_distance():
    rope, (first, second) = refopt.RotaryEncoding(2, pairing="adjacent"), np.eye(2)[:, None]
    for m, n in (7, 5), (5, 7):
        assert np.sum(rope(first, m) * rope(first, n)) == approx(np.cos(m - n))
        assert np.sum(rope(first, m) * rope(second, n)) == approx(np.sin(m - n))


def test_exercise_2_the_slowest_turn():
    assert 2 * np.pi / rotary.encoding().theta[-1] == approx(47_000, rel=0.01)


def test_exercise_3_slower_frequencies_stretch_the_positions():
    slow = refopt.RotaryEncoding(rotary.CHANNELS, pairing="adjacent", scaling=lambda t: t / 4)
    assert slow(rotary.QUERY[None], 8000) == approx(rotary.encoding()(rotary.QUERY[None], 2000))


def test_exercise_4_a_query_at_offset_zero_is_right_only_for_the_first_token():
    query = rotary.encoding()(rotary.QUERY[None], offset=0)[0]
    wrong, right = rotary.rotated(rotary.KEY, rotary.KEY_POSITIONS) @ query, rotary.scores(0)[1]
    assert wrong[0] == approx(right[0])
    assert np.ptp(wrong) > 1
