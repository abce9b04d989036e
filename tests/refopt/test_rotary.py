import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refopt import RotaryEncoding, rotary_scaling


def test_the_two_pairings():
    x = np.array([[1.0, 0, 0, 0]])
    assert RotaryEncoding(4, pairing="halves")(x, 1)[0] == pytest.approx(
        [0.5403, 0, 0.8415, 0], abs=1e-4
    )
    assert RotaryEncoding(4, pairing="adjacent")(x, 1)[0] == pytest.approx(
        [0.5403, 0.8415, 0, 0], abs=1e-4
    )


@given(st.integers(0, 10**6), st.integers(0, 10**6), st.sampled_from(["halves", "adjacent"]))
def test_scores_depend_only_on_distance_wherever_the_table_is(offset, start, pairing):
    x, rope = (
        np.random.default_rng(0).standard_normal((5, 10)),
        RotaryEncoding(8, pairing=pairing, max_sequence_length=8),
    )
    near, far = rope(x), rope(x, offset)
    np.testing.assert_allclose(far @ far.T, near @ near.T, atol=1e-8)
    for moved in (offset, start):
        assert np.array_equal(rope.shift(moved)(x, offset), far)
    assert rope.reset().start_offset == 0


def test_scalings():
    plain, scaled = (
        RotaryEncoding(128, pairing="halves", base=5e5, scaling=s)
        for s in (None, rotary_scaling.llama3(8))
    )
    assert (scaled.theta / plain.theta)[[0, -1]] == pytest.approx([1, 1 / 8])
    factor = rotary_scaling.yarn_attention_factor
    assert factor({}, 32) == pytest.approx(1.346574)
    assert (
        factor({"attention_factor": 1.0}, 32) == factor({"mscale": 1, "mscale_all_dim": 1}, 16) == 1
    )


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: RotaryEncoding(4), "pairing"),
        (lambda: RotaryEncoding(4, pairing="split"), "pairing must be one of"),
        (lambda: RotaryEncoding(3, pairing="halves"), "even"),
        (lambda: RotaryEncoding(4, pairing="halves")(np.ones((2, 2))), "4 or more"),
        (lambda: RotaryEncoding(4, pairing="halves")(np.ones((2, 4)), 0.5), "integer"),
        (
            lambda: RotaryEncoding(4, pairing="halves")(np.ones((2, 1, 4)), np.arange(3)),
            "per batch row",
        ),
        (
            lambda: RotaryEncoding.from_config(
                {"head_dim": 4, "rope_scaling": {"type": "longrope"}}, pairing="halves"
            ),
            "longrope scaling needs short_factor",
        ),
        (lambda: RotaryEncoding.from_config({}), "hidden_size"),
    ],
)
def test_bad_input_is_named(build, words):
    with pytest.raises((TypeError, ValueError), match=words):
        build()
