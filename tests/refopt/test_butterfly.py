import numpy as np
import pytest

import refopt
from refopt import butterfly


@pytest.mark.parametrize("n", [2**i for i in range(2, 13)])
def test_exact_twiddles_are_the_fft(n):
    signal, twiddles = np.random.default_rng(n).standard_normal((2, n)), butterfly.exact_twiddles(n)
    spectrum = butterfly.transform(twiddles, signal)
    np.testing.assert_allclose(spectrum, np.fft.fft(signal), atol=1e-12)
    np.testing.assert_allclose(butterfly.inverse(twiddles, spectrum) / n, signal, atol=1e-13)


def test_gradients_and_hessian_products_match_finite_differences():
    rng = np.random.default_rng(0)
    w, signal = (
        np.tile(butterfly.exact_twiddles(16), 2) + rng.normal(0, 0.1, 128),
        rng.uniform(-1, 1, (8, 16)),
    )

    def loss(w):
        return butterfly.loss(w[:64], w[64:], signal, 0.7)

    def gradient(w):
        return np.concatenate(butterfly.loss_gradient(w[:64], w[64:], signal, 0.7))

    differences = [(loss(w + nudge) - loss(w - nudge)) / 2e-6 for nudge in 1e-6 * np.eye(128)]
    np.testing.assert_allclose(gradient(w), differences, atol=1e-8)
    d = rng.standard_normal(128)
    curvature = (loss(w + 1e-4 * d) - 2 * loss(w) + loss(w - 1e-4 * d)) / 1e-8
    assert butterfly.hessian_vector_product(gradient, w, d) @ d == pytest.approx(
        curvature, rel=1e-5
    )


def test_the_rate_rule_and_the_gauss_newton_step():
    assert butterfly.rate_for_size(1.0, 16) == 0.5
    turned = butterfly.gauss_newton_step(
        np.array([1.0, 0]), np.array([0, 2.0]), lr=1.0, damping=4.0
    )
    assert np.arctan2(turned[1], turned[0]) == pytest.approx(-0.25)


def test_the_pair_clips_each_buffer_alone_and_fails_as_a_whole():
    pair, w = refopt.TwiddleOptState("sgd", 2, 2, on_angles=True), np.array([1.0, 0])
    new = pair.step_pair(w, w, np.array([0, 9.0]), np.array([0, 0.5]), lr=0.1, grad_clip=1.0)
    assert [np.arctan2(im, re) for re, im in new] == pytest.approx([-0.1, -0.05])
    with pytest.raises(ValueError, match="'decoder': the gradient has shape"):
        pair.step_pair(w, w, w, np.ones(4), lr=0.1)
    assert pair.step == 1


@pytest.mark.parametrize("n", [2, 12])
def test_bad_lengths_are_refused(n):
    with pytest.raises(ValueError, match="power of two"):
        butterfly.exact_twiddles(n)
