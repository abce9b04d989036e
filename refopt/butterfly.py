"""The FFT as a network of butterflies, each with its own learnable twiddle factor.

Twiddles are a flat buffer of shape [stages, n / 2, 2] with (re, im) last. An encoder and a decoder
of this kind are trained so that the first is the Fourier transform and the second undoes it.

Cooley and Tukey (1965), "An Algorithm for the Machine Calculation of Complex Fourier Series".
"""

import math
from collections.abc import Callable

import numpy as np

from refopt.arrays import Array
from refopt.rules.twiddle import Twiddle
from refopt.validation import Positive, conform


def stage_count(n: int, floats: int | None = None) -> int:
    """log₂ n. Raises unless n is a power of two from 4 up that `floats` twiddle entries fit."""
    if n < 4 or n & (n - 1):
        raise ValueError(f"the signal length must be a power of two from 4 up, got {n}")
    stages = n.bit_length() - 1
    if floats not in (None, stages * n):
        raise ValueError(f"length {n} needs {stages * n} twiddle floats, got {floats}")
    return stages


def exact_twiddles(n: int) -> Array:
    """The twiddles of the true FFT: w[s, b] = exp(−2πi · (b mod 2ˢ) / 2ˢ⁺¹).

    >>> transform(exact_twiddles(4), np.array([0.0, 1.0, 0.0, 0.0])).round(9)
    array([ 1.+0.j,  0.-1.j, -1.+0.j, -0.+1.j])
    """
    span = 2 ** np.arange(stage_count(n))[:, None]
    return _as_pairs(np.exp(-1j * np.pi * (np.arange(n // 2) % span) / span))


def transform(twiddles: Array, signal: Array) -> Array:
    """The network along the last axis. With exact twiddles it is `numpy.fft.fft`."""
    return _forward(twiddles, signal)[-1]


def inverse(twiddles: Array, spectrum: Array) -> Array:
    """conj(transform(conj(spectrum))). It is not normalized: a round trip multiplies by n."""
    return np.conj(transform(twiddles, np.conj(spectrum)))


def loss(encoder: Array, decoder: Array, signal: Array, spectrum_weight: float = 1.0) -> Array:
    """(Σ|R − n·x|² + spectrum_weight · Σ|Y − DFT(x)|²) / (2 · x.size)

    x is the signal, Y = transform(encoder, x) and R = inverse(decoder, Y).
    """
    spectrum = transform(encoder, signal)
    round_trip = np.sum(abs(inverse(decoder, spectrum) - signal.shape[-1] * signal) ** 2)
    spectral = np.sum(abs(spectrum - _dft(signal)) ** 2)
    return (round_trip + spectrum_weight * spectral) / (2 * signal.size)


def loss_gradient(
    encoder: Array, decoder: Array, signal: Array, spectrum_weight: float = 1.0
) -> tuple[Array, Array]:
    """The gradients of `loss` for the encoder and the decoder, as (∂/∂re, ∂/∂im) pairs."""
    encoding = _forward(encoder, signal)
    decoding = _forward(decoder, np.conj(encoding[-1]))
    error = decoding[-1] - signal.shape[-1] * np.conj(signal)
    decoder_gradient, g = _backward(decoder, decoding, error / signal.size)
    g = np.conj(g) + spectrum_weight * (encoding[-1] - _dft(signal)) / signal.size
    return _backward(encoder, encoding, g)[0], decoder_gradient


def hessian_vector_product(
    gradient: Callable[[Array], Array], twiddles: Array, direction: Array, h: float = 1e-4
) -> Array:
    """(gradient(w + h·d) − gradient(w − h·d)) / 2h, in the (re, im) coordinates."""
    conform("h", h, Positive)
    return (gradient(twiddles + h * direction) - gradient(twiddles - h * direction)) / (2 * h)


def gauss_newton_step(twiddles: Array, gradient: Array, lr: float, damping: float) -> Array:
    """The diagonal Gauss–Newton step, which has no state: turn by lr · a / (a² + damping)."""
    rule = Twiddle(lr, "gauss_newton", damping=damping)
    return rule.step(twiddles, gradient, rule.init(twiddles))[0]


def rate_for_size(lr: float, n: int) -> float:
    """lr / √log₂n: the turns of all stages add up in each output."""
    return lr / math.sqrt(stage_count(n))


def bit_reversal(n: int) -> Array:
    """The numbers below n, each with its bits in reverse order."""
    return np.arange(n).reshape([2] * stage_count(n)).T.ravel()


def _forward(twiddles: Array, signal: Array) -> list[Array]:
    """The values before each stage and after the last. A butterfly is (p + w·q, p − w·q)."""
    values = [signal[..., bit_reversal(signal.shape[-1])] + 0j]
    for stage, w in enumerate(_as_complex(twiddles, signal.shape[-1])):
        p, q = _inputs(values[-1], stage)
        turned = w.reshape(q.shape[-2:]) * q
        values.append(np.stack([p + turned, p - turned], axis=-2).reshape(signal.shape))
    return values


def _backward(twiddles: Array, values: list[Array], g: Array) -> tuple[Array, Array]:
    """From the gradient g of the output to those of the twiddles and of the input."""
    n, by_stage = g.shape[-1], []
    for stage, w in reversed(list(enumerate(_as_complex(twiddles, n)))):
        g_p, g_q = _inputs(g, stage)
        q = _inputs(values[stage], stage)[1]
        e = g_p - g_q
        by_stage.append(np.sum((e * np.conj(q)).reshape(-1, n // 2), axis=0))
        g = np.stack([g_p + g_q, np.conj(w).reshape(q.shape[-2:]) * e], axis=-2).reshape(g.shape)
    return _as_pairs(np.stack(by_stage[::-1])).reshape(twiddles.shape), g[..., bit_reversal(n)]


def _inputs(z: Array, stage: int) -> tuple[Array, Array]:
    """The two ends of each butterfly of a stage. They lie 2^stage apart."""
    blocks = z.reshape(*z.shape[:-1], -1, 2, 2**stage)
    return blocks[..., 0, :], blocks[..., 1, :]


def _dft(signal: Array) -> Array:
    return np.fft.fft(signal.astype(np.complex128))


def _as_complex(twiddles: Array, n: int) -> Array:
    pairs = twiddles.astype(np.float64).reshape(stage_count(n, twiddles.size), n // 2, 2)
    return pairs[..., 0] + 1j * pairs[..., 1]


def _as_pairs(w: Array) -> Array:
    return np.stack([w.real, w.imag], axis=-1).ravel()
