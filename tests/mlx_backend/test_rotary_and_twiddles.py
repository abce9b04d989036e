import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_backend as optim
import refopt
from tests.mlx_backend.helpers import module, on
from tests.support import same_bits


@pytest.mark.parametrize("device", ["cpu", "metal-simulator"])
@pytest.mark.parametrize("offset", [0, -70, 10**5, 10**7, 2**24 + 1])
@pytest.mark.parametrize("pairing", ["halves", "adjacent"])
@pytest.mark.parametrize("angles", ["exact", "float32"])
def test_rotary_is_exact_at_any_offset(angles, pairing, offset, device):
    exact = refopt.RotaryEncoding(128, pairing=pairing, angles=angles)
    x, (firsts, seconds), angle = (
        np.zeros((64, 128), "f"),
        exact.channels(),
        np.random.default_rng(0).uniform(0, 7, (64, 64)),
    )
    x[:, firsts], x[:, seconds] = np.cos(angle), np.sin(angle)
    for given in (offset, mx.array(offset)):
        with on(device):
            got = optim.RotaryEncoding(128, pairing=pairing, angles=angles)(mx.array(x), given)
        assert abs(np.array(got) - exact(x.astype(float), offset)).max() < 3e-7


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16], ids=str)
def test_the_rotary_kernel_reads_views_of_any_strides(dtype):
    rope = optim.RotaryEncoding(8, pairing="halves", attention_factor=1.25)
    x, offsets = mx.random.normal((2, 5, 3, 24)).astype(dtype), mx.array([9, 0, 4000, 0])[::2]
    for view in (
        x[..., :12].swapaxes(1, 2),
        x[::-1, :, 0, ::-2],
        mx.broadcast_to(x[0, 0, 0, :12], (2, 1, 12)),
    ):
        with on("metal-simulator"):
            got = rope(view, offsets)
        with on("graph"):
            assert got.dtype == dtype and mx.allclose(got, rope(view, offsets), 0, 1e-6)


def test_the_rotary_kernel_has_the_derivatives_and_the_vmap_of_the_graph():
    rope = optim.RotaryEncoding(8, pairing="adjacent", attention_factor=1.25)
    x, results = mx.random.normal((2, 5, 12)), []

    def loss(x):
        return (rope(x, 7) * mx.arange(12)).sin().sum()

    for device in ("metal", "graph"):
        with on(device):
            bend = mx.grad(lambda x: mx.grad(loss)(x).square().sum())
            ways = [mx.compile(mx.grad(loss)), mx.vmap(loss), mx.vmap(mx.grad(loss)), bend]
            results.append([way(x) for way in ways] + mx.jvp(loss, [x], [x])[1])
    for got, expected in zip(*results, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5 * abs(expected).max().item())


@pytest.mark.parametrize("traditional", [False, True])
def test_rotary_stands_where_rope_does(traditional):
    x = mx.random.normal((2, 3, 5, 12))
    ropes = (
        nn.RoPE(8, traditional),
        optim.RotaryEncoding(8, pairing="adjacent" if traditional else "halves"),
    )
    for offset in (3, mx.array([1, 9])):
        results = [
            mx.value_and_grad(lambda x: (rope(x, offset=offset) * mx.arange(12)).sin().sum())(x)
            for rope in ropes
        ]
        assert all(mx.allclose(a, b, atol=1e-3) for a, b in zip(*results, strict=True))


def test_rotary_takes_a_traced_offset_and_has_nothing_to_train_or_degrade():
    model, x, traces = module(rope=optim.RotaryEncoding(8, pairing="halves")), mx.ones((1, 8)), []
    expected = [model.rope(x, offset) for offset in (1, 257, 10**6)]
    model.set_dtype(mx.bfloat16)
    encode = mx.compile(
        lambda offset: traces.append(1) or model.rope(x, offset), inputs=model.state
    )
    assert all(
        mx.allclose(encode(mx.array(o)), y, atol=1e-6)
        for o, y in zip((1, 257, 10**6), expected, strict=True)
    )
    assert len(traces) == 1 and model.parameters() == {"rope": {}}
    assert mx.array_equal(model.rope(x, 257), expected[1])


def test_rotary_keeps_its_shift_and_scaling_in_a_record(tmp_path):
    rope = optim.RotaryEncoding(
        8, pairing="adjacent", scaling=refopt.rotary_scaling.linear(4)
    ).shift(100)
    refopt.save(tmp_path / "rope", rope)
    loaded = optim.RotaryEncoding(2, pairing="halves").load(tmp_path / "rope")
    assert (loaded.start_offset, loaded.theta[0], loaded.theta.dtype) == (100, 0.25, np.float64)
    np.testing.assert_allclose(
        loaded.freq_complex, refopt.load(tmp_path / "rope").freq_complex, atol=5e-7
    )


@pytest.mark.parametrize("n", [4, 64, 4096])
def test_exact_twiddles_are_the_fft(n):
    signal, twiddles = mx.random.normal((2, n)), optim.butterfly.exact_twiddles(n)
    np.testing.assert_allclose(
        optim.butterfly.transform(twiddles, signal),
        np.fft.fft(np.array(signal)),
        atol=3e-6 * n**0.5,
    )
    assert abs(optim.butterfly.loss_gradient(twiddles, twiddles, signal)[0]).max() < 1e-5 * n


@pytest.mark.parametrize("method", ["sgd", "adam", "diag_precond"])
def test_the_pair_follows_the_reference_across_a_save(tmp_path, method):
    rng = np.random.default_rng(0)
    expected = [refopt.butterfly.exact_twiddles(n).astype("f") for n in (4, 8)]
    got, (ours, theirs) = (
        map(mx.array, expected),
        (p.TwiddleOptState(method, 8, 24, beta1=0.5) for p in (optim, refopt)),
    )
    for _ in range(3):
        gradients = [rng.standard_normal(w.shape, "f") for w in expected]
        expected = theirs.step_pair(*expected, *gradients, lr=0.01, grad_clip=1.0)
        got = ours.step_pair(*got, *map(mx.array, gradients), lr=0.01, grad_clip=1.0)
        ours.save(tmp_path / "pair")
        before, ours = ours, optim.TwiddleOptState(method, 8, 24).load(tmp_path / "pair")
        assert same_bits(before, ours)
    np.testing.assert_allclose(np.concatenate(got), np.concatenate(expected), atol=1e-6)
    assert (ours.step, ours.beta1) == (3, 0.5)
    with pytest.raises(refopt.RecordError, match="not for"):
        optim.TwiddleOptState(method, 8, 8).load(tmp_path / "pair")


@pytest.mark.parametrize(("n", "batch"), [(8, 3), (256, 40)])
@pytest.mark.slow
def test_every_way_to_differentiate_the_network_agrees(n, batch):
    butterfly, rng = optim.butterfly, np.random.default_rng(0)
    exact = refopt.butterfly.exact_twiddles(n)
    arrays = [*(exact + rng.normal(0, 0.1, (2, exact.size))), rng.uniform(-1, 1, (batch, n))]
    encoder, decoder, signal = (mx.array(a.astype("f")) for a in arrays)
    expected = refopt.butterfly.loss_gradient(*arrays, 0.5)
    gradient = mx.grad(lambda e, d, x: butterfly.loss(e, d, x, 0.5), (0, 1))
    each = mx.vmap(lambda x: gradient(encoder, decoder, x))(signal)
    for got in (
        butterfly.loss_gradient(encoder, decoder, signal, 0.5),
        gradient(encoder, decoder, signal),
        mx.compile(gradient)(encoder, decoder, signal),
        [g.mean(0) for g in each],
    ):
        np.testing.assert_allclose(got, expected, atol=1e-5 * abs(expected[0]).max())
    # The slope along the gradient, and the change of the gradient along it.
    along = mx.array(expected[0] / np.linalg.norm(expected[0]))
    slope = mx.jvp(lambda e: butterfly.loss(e, decoder, signal, 0.5), [encoder], [along])[1][0]
    assert slope.item() == pytest.approx(np.linalg.norm(expected[0]), rel=1e-4)
    curvature = refopt.butterfly.hessian_vector_product(
        lambda e: refopt.butterfly.loss_gradient(e, *arrays[1:], 0.5)[0], arrays[0], np.array(along)
    )
    got = mx.grad(lambda e: (gradient(e, decoder, signal)[0] * along).sum())(encoder)
    np.testing.assert_allclose(got, curvature, atol=1e-4 * abs(curvature).max())
