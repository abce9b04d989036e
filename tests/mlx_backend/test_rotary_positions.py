"""Encodings that depend on the length, take listed positions, or turn the last channels."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim
import refopt
from refopt.rotary import interleaved
from refopt.rotary_scaling import DynamicNtk, LongRope
from tests.mlx_backend.helpers import on
from tests.support import same_bits

LONGROPE = LongRope([1, 1.5, 2, 3], [1, 4, 9, 30], 100, long_attention_factor=1.25)
DYNAMIC = DynamicNtk(3.0, 100)
EVERYTHING = {"scaling": LONGROPE, "side": "last", "axes": interleaved([2, 1, 1])}
X = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 2, 3, 12)).astype("f")


def both(**settings):
    return (p.RotaryEncoding(8, pairing="halves", **settings) for p in (optim, refopt))


def agree(got, expected):
    return abs(np.array(got) - expected).max() < 3e-7


@pytest.mark.parametrize("angles", ["exact", "float32"])
@pytest.mark.parametrize("scaling", [LONGROPE, DYNAMIC], ids=["longrope", "dynamic"])
def test_one_trace_follows_the_length_and_stays_exact(scaling, angles):
    (rope, exact), traces = both(scaling=scaling, angles=angles), []
    encode = mx.compile(lambda x, offset: traces.append(1) or rope(x, offset))
    for offset in (-5, 97, 98, 10**7, 0):
        expected = exact(X.astype(float), offset)
        assert agree(encode(mx.array(X), mx.array(offset)), expected)
        assert agree(rope(mx.array(X), offset), expected)
    assert len(traces) == 1


@pytest.mark.parametrize("device", ["graph", "metal"])
@pytest.mark.parametrize("scaling", [LONGROPE, DYNAMIC], ids=["longrope", "dynamic"])
def test_listed_positions_and_their_gradient(scaling, device):
    rope, exact = both(**EVERYTHING | {"scaling": scaling})
    positions = np.random.default_rng(0).integers(0, 10**6, (3, 2, 3), np.int32)
    with on(device):
        for given, offset in (positions, 0), (positions[:, 0] % 50, np.array([4, 9])):

            def encode(x):
                return rope(x, mx.array(offset), positions=mx.array(given))

            (y,), (back,) = mx.vjp(encode, [mx.array(X)], [mx.array(X)])
            assert agree(y, exact(X.astype(float), offset, positions=given))
            # The gradient is the transpose, and so the rotation's matrix can be read off.
            units = np.eye(12)[:, None, None, None] * np.ones(X.shape)
            columns = [(exact(unit, offset, positions=given) * X).sum(-1) for unit in units]
            assert agree(back, np.stack(columns, axis=-1))


def test_nothing_to_rotate():
    rope, exact = both(**EVERYTHING)
    x, positions = np.ones((2, 0, 8), "f"), np.zeros((3, 0), np.int32)
    assert rope(mx.array(x), positions=mx.array(positions)).shape == x.shape
    assert exact(x, positions=positions).shape == exact(x).shape == x.shape


@pytest.mark.parametrize("package", [refopt, optim])
def test_items_and_copies_are_whole_and_independent(package):
    rope = package.RotaryEncoding(8, pairing="adjacent", **EVERYTHING).shift(7)
    before = refopt.into_item(rope.copy())
    for other in rope.copy(), package.RotaryEncoding.from_item(rope.into_item()):
        assert type(other) is type(rope) and same_bits(other.into_item(), before)
        assert repr(other) == repr(rope)
    other = rope.copy()
    other.theta[:] = 0
    getattr(other, "spec", other).freq_complex[:] = 0
    other.shift(50)
    assert same_bits(rope.into_item(), before)
    with pytest.raises(refopt.RecordError, match="not RotaryEncoding"):
        package.RotaryEncoding.from_item(refopt.into_item(DYNAMIC))


@pytest.mark.parametrize("package", [refopt, optim])
def test_repr_is_one_line_of_settings(package):
    assert repr(package.RotaryEncoding(8, pairing="halves", **EVERYTHING).shift(7)) == (
        "RotaryEncoding(8, pairing='halves', theta=[1 ... 0.000333], table=range(7, 2055), "
        "side='last', length_scaling=LongRope(4 factors, context=100, long_attention_factor=1.25), "
        "pairs_per_axis=[2, 1, 1])"
    )


@pytest.mark.parametrize("scaling", [LONGROPE, DYNAMIC], ids=["longrope", "dynamic"])
def test_a_file_keeps_everything(scaling, tmp_path):
    rope, exact = both(**EVERYTHING | {"scaling": scaling})
    rope.save(tmp_path / "rope")
    assert same_bits(refopt.load(tmp_path / "rope"), exact)
    loaded = optim.RotaryEncoding(2, pairing="adjacent").load(tmp_path / "rope")
    assert agree(loaded(mx.array(X), 5000), exact(X.astype(float), 5000))


@pytest.mark.parametrize(
    ("positions", "words"),
    [
        (np.zeros((2, 3), int), r"\(3, 3\) or \(3, 1, 3\) or \(3, 2, 3\)"),
        (np.ones((3, 3)), "integ"),
    ],
)
def test_bad_positions_are_named(positions, words):
    for rope, convert in zip(both(**EVERYTHING), (mx.array, np.asarray), strict=True):
        with pytest.raises((TypeError, ValueError), match=words):
            rope(convert(X), positions=convert(positions))
