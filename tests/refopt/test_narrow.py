import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import refopt
from refopt import narrow
from refopt.arrays import dtype_named

HALVES = [dtype_named("bfloat16"), np.dtype(np.float16)]


@given(
    arrays(np.float32, 20, elements=st.floats(2**-13, 60000, width=32)),
    st.sampled_from(HALVES),
    st.sampled_from([-1, 1]),
)
def test_a_residual_restores_every_bit(magnitudes, dtype, sign):
    master = sign * magnitudes
    x, residual = narrow.split(master, dtype)
    assert np.array_equal(narrow.join(x, residual), master)
    assert np.all(abs(x.astype(float) - master) <= abs(master.astype(dtype).astype(float) - master))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("stale", [-32768, -1, 32767])
def test_a_stale_residual_does_not_move_an_edited_weight(dtype, stale):
    x = np.array([0, -0.0, 1, -2, 1.99, 1e-6], dtype)
    assert np.array_equal(narrow.split(narrow.join(x, np.full(6, stale, np.int16)), dtype)[0], x)


@pytest.mark.parametrize("value", [1.001, -0.3, 1e-6, 123.456])
@pytest.mark.parametrize("kind", ["bfloat16", "float16", "int8", "uint8"])
def test_stochastic_rounding_is_unbiased(kind, value):
    def rounded(shape, step):
        x, random = (
            np.full(shape, abs(value) if kind == "uint8" else value, np.float32),
            narrow.random_bits(shape, step, "m"),
        )
        if "int" in kind:
            return narrow.Blocks.encode(x, kind == "int8", random).decode().astype(float) - x
        return narrow.round_stochastically(x, np.dtype(kind), random).astype(float) - x

    over_elements = rounded((100_000,), 1)
    over_steps = np.concatenate([rounded((1,), step) for step in range(1500)])
    for errors in (over_elements, over_steps):
        assert len(set(errors)) == 2
        assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(len(errors))


def test_a_small_second_moment_beside_a_large_one_never_decodes_to_zero():
    v = np.array([1, 1e-8, 1e-30, 0], np.float32)
    decoded = narrow.Blocks.encode(v, False, narrow.random_bits((4,), 1, "v")).decode()
    assert decoded[:2] == pytest.approx(v[:2], rel=0.125)
    assert decoded[2] > v[2] and decoded[3] == 0


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_a_narrow_second_moment_decays(state_dtype):
    rule, x = refopt.Adam(0.0, state_dtype=state_dtype), np.ones(512, np.float32)
    _, state = rule.step(x, x, rule.init(x))
    for _ in range(1000):
        _, state = rule.step(x, 0 * x, state)
    assert refopt.storage.decode(state.exp_avg_sq).mean() == pytest.approx(3.68e-4, rel=0.05)


def test_ml_dtypes_is_loaded_only_once_bfloat16_is_needed(tmp_path):
    script = """
import sys, numpy as np, refopt
x = np.ones(3, np.float16)
_, state = refopt.Adam().step(x, x, refopt.Adam().init(x))
refopt.save(sys.argv[1], state)
print(refopt.load(sys.argv[1]).exp_avg.dtype, "ml_dtypes" in sys.modules)
print(refopt.load(sys.argv[2]).exp_avg.dtype)
"""
    refopt.save(tmp_path / "half", refopt.Adam().init(np.ones(3)), precision="half")
    command = [sys.executable, "-c", script, tmp_path / "full", tmp_path / "half"]
    assert subprocess.check_output(command, text=True).split() == ["float32", "False", "bfloat16"]
