"""The butterfly network of `refopt.butterfly` on MLX.

`hessian_vector_product` and `rate_for_size` are the reference's own functions.
"""

import math

import mlx.core as mx

from mlx_backend.butterfly.stages import backward, bit_reversal, forward, stages_of
from mlx_backend.kernels.sums import total
from mlx_backend.kernels.workarounds import kernel_input
from mlx_backend.rules.twiddle import Twiddle
from refopt.butterfly import hessian_vector_product, rate_for_size, stage_count

__all__ = [
    "exact_twiddles",
    "gauss_newton_step",
    "hessian_vector_product",
    "inverse",
    "loss",
    "loss_gradient",
    "rate_for_size",
    "transform",
]


def exact_twiddles(n: int) -> mx.array:
    """The twiddles of the true FFT, as a flat buffer of (re, im) pairs."""
    span = mx.array([[2**stage] for stage in range(stage_count(n))])
    angle = (mx.arange(n // 2) % span) / span * -math.pi
    return mx.stack([mx.cos(angle), mx.sin(angle)], axis=-1).reshape(-1)


def transform(twiddles: mx.array, signal: mx.array) -> mx.array:
    """The network along the last axis. With exact twiddles it is `mx.fft.fft`."""
    return _network(twiddles, _columns(signal)).T.reshape(signal.shape)


def inverse(twiddles: mx.array, spectrum: mx.array) -> mx.array:
    """conj(transform(conj(spectrum))). It is not normalized: a round trip multiplies by n."""
    return mx.conj(transform(twiddles, mx.conj(spectrum)))


def loss(
    encoder: mx.array, decoder: mx.array, signal: mx.array, spectrum_weight: float = 1.0
) -> mx.array:
    """The error of the round trip, plus that of the spectrum. See `refopt.butterfly.loss`."""
    x = _columns(signal)
    spectrum = _network(encoder, x)
    round_trip = _squared(_network(decoder, mx.conj(spectrum)) - len(x) * mx.conj(x))
    spectral = _squared(spectrum - _columns(mx.fft.fft(signal)))
    return total((round_trip + spectrum_weight * spectral).flatten()).squeeze() / (2 * signal.size)


@mx.compile
def loss_gradient(
    encoder: mx.array, decoder: mx.array, signal: mx.array, spectrum_weight: float = 1.0
) -> tuple[mx.array, mx.array]:
    """The gradients of `loss` for the encoder and the decoder."""
    # Autodiff gives the same, in three times as many kernels.
    x = _columns(signal)
    n, order = len(x), bit_reversal(len(x))
    encoder_stages, decoder_stages = stages_of(encoder, n), stages_of(decoder, n)
    encoding = forward(encoder_stages, x[order])
    decoding = forward(decoder_stages, mx.conj(encoding[-1][order]))
    of_decoder, g = backward(decoder_stages, decoding, decoding[-1] - kernel_input(n) * mx.conj(x))
    g = mx.conj(g[order]) + kernel_input(spectrum_weight) * (encoding[-1] - mx.fft.fft(x, axis=0))
    of_encoder, count = backward(encoder_stages, encoding, g)[0], kernel_input(signal.size)
    return _like(encoder, of_encoder / count), _like(decoder, of_decoder / count)


def gauss_newton_step(
    twiddles: mx.array, gradient: mx.array, lr: float, damping: float
) -> mx.array:
    """The diagonal Gauss–Newton step, which has no state: turn by lr · a / (a² + damping)."""
    return Twiddle(lr, "gauss_newton", damping=damping).apply_gradients(gradient, twiddles)


def _columns(signal: mx.array) -> mx.array:
    """Complex, as [n, batch], so that every stage works on long rows."""
    if not signal.size:
        raise ValueError(f"the signal is empty: it has shape {signal.shape}")
    return signal.reshape(-1, signal.shape[-1]).T.astype(mx.complex64)


def _squared(z: mx.array) -> mx.array:
    return mx.square(mx.real(z)) + mx.square(mx.imag(z))


def _like(twiddles: mx.array, pairs: mx.array) -> mx.array:
    return pairs.astype(twiddles.dtype).reshape(twiddles.shape)


@mx.compile
def _network(twiddles: mx.array, z: mx.array) -> mx.array:
    order = bit_reversal(len(z))
    # The gradient of indexing is a scatter, and Metal scatters no complex numbers.
    reordered = mx.real(z)[order] + 1j * mx.imag(z)[order]
    return forward(stages_of(twiddles, len(z)), reordered, for_autodiff=True)[-1]
