"""What docs/learn/low-precision.md says of its pictures, and the answers to its exercises."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from pytest import approx

from docs.figures import low_precision as lesson

GAP = 2.0**-7
EXACT = 1 + lesson.RATE * np.arange(lesson.STEPS + 1)


@pytest.mark.parametrize(
    ("dtype", "bits", "limits"),
    [
        (np.float32, (8, 23), (1.2e-7, 1.4e-45, 3.4e38)),
        (bfloat16, (8, 7), (0.0078, 9.2e-41, 3.4e38)),
        (np.float16, (5, 10), (0.00098, 6.0e-8, 65504)),
    ],
)
def test_the_table_of_formats(dtype, bits, limits):
    info = finfo(dtype)
    assert (info.nexp, info.nmant) == bits
    found = [float(value) for value in (info.eps, info.smallest_subnormal, info.max)]
    assert found == approx(limits, rel=0.01, abs=0)


def test_rounding_to_nearest_stalls_and_the_residual_keeps_up():
    assert (lesson.climb_rounded_to_nearest() == 1).all()
    assert abs(lesson.climb("residual")[:, 0] - EXACT).max() <= GAP / 2


def test_stochastic_rounding_is_right_on_average_with_the_derived_spread():
    weights = lesson.climb("stochastic", 2000)
    assert weights.mean(axis=1) == approx(EXACT, abs=0.002)
    assert weights[-1].std() == approx(0.026, rel=0.06)
    assert lesson.climb("stochastic")[-1] == approx(1.1, abs=0.02)


def test_no_bfloat16_decays_by_a_thousandth_and_a_sum_of_ones_sticks():
    every_fraction = 1 + GAP * np.arange(128)
    for factor in (0.999, 1 - 0.99 * 2**-9, 1 + 0.99 * 2**-9):
        assert ((factor * every_fraction).astype(bfloat16) == every_fraction).all()
    assert sum([bfloat16(1)] * 300, bfloat16(0)) == 256


def test_float16_arithmetic_fails_for_small_gradients_and_the_rule_does_not():
    g = lesson.GRADIENTS
    narrow = lesson.first_step_in_float16(g)
    assert narrow.dtype == np.float16
    assert np.isinf(narrow[g < 0.0054]).all()
    assert 0.2 < abs(narrow[g > 0.0055] - 1).max() < 0.3
    assert np.isnan(lesson.first_step_in_float16(np.zeros(1, np.float16))).all()
    assert lesson.first_step(g) == approx(1, abs=0.001)


def test_the_shortest_step_that_moves_a_weight_of_two_hundredths():
    x = float(bfloat16(0.02))
    assert [bfloat16(x + step) != x for step in (1e-5, 6.0e-5, 6.2e-5)] == [False, False, True]


def test_a_larger_eps_makes_the_step_ten_times_too_long():
    step = lesson.first_step_in_float16(np.full(1, 0.001, np.float16), eps=1e-4)
    assert float(step[0]) == approx(10, rel=0.01)


def test_only_one_loss_scale_fits():
    info = np.finfo(np.float16)
    low, high = float(info.smallest_normal), float(info.max)
    assert [k for k in range(40) if low <= 1e-9 * 2**k and 0.5 * 2**k <= high] == [16]
