import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_backend as optim
from mlx_backend.kernels import narrow
from mlx_backend.kernels.dtypes import from_numpy, to_numpy
from refopt import narrow as specified
from refopt.registry import rules
from refopt.trees import flatten
from tests.mlx_backend.helpers import module, on, packed, snapshot, stepper
from tests.support import EUCLIDEAN, same_bits, settings_for


def run(optimizer, x, gradients):
    for g in gradients:
        x = optimizer.apply_gradients(g, x)
        mx.eval(x, optimizer.state)
    return x


@pytest.mark.parametrize(
    ("optimizer", "start", "g", "steps", "expected"),
    [
        (optim.Adam(1e-5), 0.02, 1, 1000, 0.0100),
        (optim.AdamW(1e-5, weight_decay=0.1), 1, 0, 20_000, 0.980),
        (optim.AdamW(1e-3, weight_decay=0.1), 1, 0, 1000, 0.9048),
    ],
)
def test_small_updates_add_up_in_bfloat16(optimizer, start, g, steps, expected):
    x = run(optimizer, mx.full(3, start, mx.bfloat16), [mx.full(3, g, mx.bfloat16)] * steps)
    assert x.dtype == mx.bfloat16
    assert x[0].item() == pytest.approx(expected, abs=2 ** (np.floor(np.log2(expected)) - 7))


def test_moments_are_float32_beside_bfloat16():
    def second_moment(gradients):
        run(
            optimizer := optim.Adam(1e-5),
            mx.ones(256, mx.bfloat16),
            (g.astype(mx.bfloat16) for g in gradients),
        )
        return optimizer.checkpoint().state.parameters[""].exp_avg_sq.mean()

    assert second_moment([mx.ones(256)] * 1000) == pytest.approx(0.632, rel=1e-3)
    assert second_moment([mx.ones(256)] + [mx.zeros(256)] * 1000) == pytest.approx(
        3.68e-4, rel=1e-3
    )
    assert second_moment(mx.random.normal((3000, 256), key=mx.random.key(0))) == pytest.approx(
        0.95, rel=0.01
    )


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
def test_16_bit_parameters_follow_a_float32_master(dtype):
    start = (0.02 * mx.random.normal((999,), key=mx.random.key(0))).astype(dtype)
    gradients, optimizer = (
        list(mx.random.normal((30, 999), key=mx.random.key(1))),
        optim.AdamW(1e-5),
    )
    master, x = (
        run(optim.AdamW(1e-5), start.astype(mx.float32), gradients),
        run(optimizer, start, gradients),
    )
    joined = specified.join(to_numpy(x), optimizer.checkpoint().state.parameters[""].residual)
    assert x.dtype == dtype and np.all(joined != to_numpy(start))
    np.testing.assert_allclose(joined, master, rtol=3e-7, atol=1e-11)


@pytest.mark.parametrize("name", EUCLIDEAN)
def test_float16_stays_finite_and_moves(name):
    for size in (0, 1e-4, 1e-3, 300):
        optimizer, x = (
            getattr(optim, name)(max(1e-3, rules()[name]().learning_rate), **settings_for(name)),
            mx.ones((1, 33), mx.float16),
        )
        new = run(optimizer, x, [mx.full((1, 33), size, mx.float16)] * 2)
        assert new.dtype == mx.float16 and mx.isfinite(new).all()
        assert (
            size < 300
            or (new < 1).all()
            or optimizer.checkpoint().state.parameters[""].residual.all()
        )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_encodings_are_the_specified_ones_bit_for_bit(dtype):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal(9999) * 10.0 ** rng.uniform(-9, 4, 9999)).astype("f")
    x[:8] = [0, 1, -2, 1 + 2**-8, 1 - 2**-9, 1 - 2**-24, 2 - 2**-23, 1 + 3 * 2**-8]
    random, ours = (
        specified.random_bits(x.shape, 7, "m"),
        narrow.random_bits(narrow.indices(x.shape), mx.array(7), "m"),
    )
    split = specified.split(x, np.dtype(dtype))
    pairs = [
        *zip(narrow.split(mx.array(x), getattr(mx, dtype)), split, strict=True),
        (narrow.join(*map(from_numpy, split)), specified.join(*split)),
        (
            narrow.round_stochastically(mx.array(x), getattr(mx, dtype), ours),
            specified.round_stochastically(x, np.dtype(dtype), random),
        ),
    ]
    for signed, moment in ((True, x), (False, x * x)):
        blocks, (codes, top) = (
            specified.Blocks.encode(moment, signed, random),
            narrow.encode_blocks(mx.array(moment), x.shape, signed, ours),
        )
        pairs += [
            (codes, blocks.codes),
            (top, blocks.top),
            (narrow.decode_blocks(codes, top, x.shape), blocks.decode()),
        ]
    assert [np.array_equal(to_numpy(got), expected) for got, expected in pairs] == [True] * len(
        pairs
    )


def test_every_finite_bfloat16_splits_and_joins_as_specified():
    high = np.arange(0x7F7F) << 16
    low = [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF, 0x1234]
    x = specified.from_bits(np.add.outer(high, low)).ravel()
    x = np.concatenate([x, -x, [0]], dtype="f")
    if mx.default_device() != mx.cpu:
        x = x[abs(x) > 2e-38]  # a GPU flushes subnormal numbers
    expected = specified.split(x, np.dtype("bfloat16"))
    got = mx.compile(lambda x: narrow.split(x, mx.bfloat16))(mx.array(x))
    assert all(np.array_equal(to_numpy(a), b) for a, b in zip(got, expected, strict=True))
    assert np.array_equal(mx.compile(narrow.join)(*got), x)


def test_bfloat16_keeps_infinities_and_the_sign_of_zero():
    x = mx.array([np.inf, -np.inf, mx.finfo(mx.float32).max, -0.0, 0.0])
    rounded, residual = narrow.split(x, mx.bfloat16)
    assert str(rounded.tolist()) == "[inf, -inf, inf, -0.0, 0.0]"
    assert str(narrow.join(rounded, residual)[3:].tolist()) == "[-0.0, 0.0]"


@pytest.mark.parametrize("device", ["cpu", "graph", "metal-simulator"])
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
@pytest.mark.parametrize("optimizer", [optim.AdamW, optim.Adam])
def test_an_infinite_parameter_stays_infinite(device, dtype, optimizer):
    with on(device):
        optimizer = optimizer(1e-3)
        x = run(optimizer, mx.array([1, 3, -3, 5], dtype), [mx.array([0, -1, 1, 1], dtype)])
        x[1:] = mx.array([np.inf, -np.inf, np.inf])  # beside the residuals of finite values
        x = run(optimizer, x, [mx.zeros(4, dtype)] * 2)
        assert x.tolist() == [pytest.approx(1, abs=1e-3), np.inf, -np.inf, np.inf]


def test_clip_grad_norm_keeps_a_float64_limit():
    with mx.stream(mx.cpu):
        clipped, _ = optim.clip_grad_norm([mx.array([3, 4], mx.float64)], 0.1)
        assert clipped[0].tolist() == pytest.approx([0.06, 0.08], rel=1e-14)


def test_clip_grad_norm_leaves_the_finite_values_beside_a_nan():
    (clipped,), norm = optim.clip_grad_norm([mx.array([3.0, np.nan])], 1.0)
    assert clipped[0] == 3 and mx.isnan(norm)


def test_nan_stays_nan():
    nan = mx.array([0x7FFFFFFF, 0xFFFFFFFF], mx.uint32).view(mx.float32)
    for dtype in (mx.bfloat16, mx.float16):
        assert mx.isnan(narrow.split(nan, dtype)[0]).all()
        assert mx.isnan(narrow.round_stochastically(nan, dtype, mx.full(2, 2**31, mx.uint32))).all()


@pytest.mark.parametrize(("state_dtype", "size"), [(None, 12), ("bfloat16", 6), ("int8", 4.0625)])
def test_bytes_per_parameter(state_dtype, size):
    optimizer = optim.AdamW(
        state_dtype=state_dtype, rounding="stochastic" if state_dtype else "residual"
    )
    x = mx.ones((64, 64), mx.bfloat16)
    x = optimizer.apply_gradients(x, x)
    assert sum(a.nbytes for a in flatten([x, packed(optimizer)["packs"]]).values()) == size * x.size
    assert sum(a.nbytes for a in flatten(packed(optimizer) | {"packs": {}}).values()) < 300


@given(
    st.lists(st.integers(1, 70_000), min_size=1, max_size=4),
    st.sampled_from([1e-30, 1e-15, 1.0, 1e18, 1e30]),
)
def test_the_norm_is_right_at_any_scale(sizes, scale):
    gradients = [
        np.float32(scale) * np.random.default_rng(n).standard_normal(n, "f") for n in sizes
    ]
    optimizer = optim.SGD(1.0, max_grad_norm=scale / 1e3, skip_nonfinite=False)
    arrays = [mx.array(g) for g in gradients]
    new, norm = (
        optimizer.apply_gradients(arrays, [mx.zeros(n) for n in sizes]),
        np.linalg.norm(np.concatenate(gradients).astype(float)),
    )
    assert optimizer.grad_norm.item() == pytest.approx(norm, rel=1e-6, abs=0)
    assert np.linalg.norm(np.concatenate(new).astype(float)) == pytest.approx(
        min(norm, scale / 1e3), rel=1e-6, abs=0
    )


@pytest.mark.parametrize("leaves", [400, 1024])
def test_clip_grad_norm_does_not_sum_in_16_bits(leaves):
    clipped, norm = optim.clip_grad_norm([mx.ones(1, mx.bfloat16) for _ in range(leaves)], 1.0)
    assert norm.item() == pytest.approx(leaves**0.5) and clipped[0].dtype == mx.bfloat16
    assert optim.clip_grad_norm({"g": mx.array([3e19, 4e19])}, 1.0)[0][
        "g"
    ].tolist() == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "narrow_state", [{}, {"state_dtype": "int8", "rounding": "stochastic"}], ids=["wide", "narrow"]
)
def test_a_skipped_step_leaves_no_trace_but_its_count(compiled, narrow_state):
    def train(gradients):
        model = module(a=mx.ones(70), b=mx.ones(70, mx.bfloat16))
        optimizer = optim.AdamW(
            optim.linear_schedule(0.1, 0.01, 9), max_grad_norm=1.0, **narrow_state
        )
        step, _ = stepper(
            optimizer, model, compiled, lambda _, g: {"a": mx.ones(70), "b": mx.full(70, g)}
        )
        for g in gradients:
            step(mx.array(g))
        return optimizer.skipped_steps.item(), [
            snapshot(model.parameters()),
            optimizer.checkpoint().state.parameters,
            optimizer.step.item(),
        ]

    (skipped, run), (none, clean) = train([np.inf, 1.0, np.nan, -2.0]), train([1.0, -2.0])
    assert (skipped, none) == (2, 0) and same_bits(run, clean)
