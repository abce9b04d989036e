"""The butterfly network of `refopt.butterfly` on MLX. Its gradient comes from autodiff."""

import math

import mlx.core as mx

from mlx_backend.rules.twiddle import Twiddle
from refopt.butterfly import bit_reversal, hessian_vector_product, rate_for_size, stage_count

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

Parts = tuple[mx.array, mx.array]


def exact_twiddles(n: int) -> mx.array:
    """The twiddles of the true FFT, as a flat buffer of (re, im) pairs."""
    span = mx.array([[2**stage] for stage in range(stage_count(n))])
    angle = (mx.arange(n // 2) % span) / span * -math.pi
    return mx.stack([mx.cos(angle), mx.sin(angle)], axis=-1).reshape(-1)


def transform(twiddles: mx.array, signal: mx.array) -> mx.array:
    """The network along the last axis. With exact twiddles it is `mx.fft.fft`."""
    re, im = _network(twiddles, _parts(signal))
    return (re + 1j * im).T.reshape(signal.shape)


def inverse(twiddles: mx.array, spectrum: mx.array) -> mx.array:
    """conj(transform(conj(spectrum))). It is not normalized: a round trip multiplies by n."""
    return mx.conj(transform(twiddles, mx.conj(spectrum)))


def loss(
    encoder: mx.array, decoder: mx.array, signal: mx.array, spectrum_weight: float = 1.0
) -> mx.array:
    """The error of the round trip, plus that of the spectrum. See `refopt.butterfly.loss`."""
    x, target, n = _parts(signal), _parts(mx.fft.fft(signal)), signal.shape[-1]
    re, im = _network(encoder, x)
    back_re, back_im = _network(decoder, (re, -im))
    round_trip = mx.square(back_re - n * x[0]) + mx.square(back_im + n * x[1])
    spectral = mx.square(re - target[0]) + mx.square(im - target[1])
    return (round_trip + spectrum_weight * spectral).sum() / (2 * signal.size)


@mx.compile
def loss_gradient(
    encoder: mx.array, decoder: mx.array, signal: mx.array, spectrum_weight: float = 1.0
) -> Parts:
    """The gradients of `loss` for the encoder and the decoder."""
    return mx.grad(loss, argnums=(0, 1))(encoder, decoder, signal, spectrum_weight)


def gauss_newton_step(
    twiddles: mx.array, gradient: mx.array, lr: float, damping: float
) -> mx.array:
    """The diagonal Gauss–Newton step, which has no state: turn by lr · a / (a² + damping)."""
    return Twiddle(lr, "gauss_newton", damping=damping).apply_gradients(gradient, twiddles)


def _parts(signal: mx.array) -> Parts:
    """Real and imaginary parts as [n, batch], so that every stage works on long rows."""
    columns = signal.reshape(-1, signal.shape[-1]).T
    return mx.real(columns).astype(mx.float32), mx.imag(columns).astype(mx.float32)


def _network(twiddles: mx.array, z: Parts) -> Parts:
    n, batch = z[0].shape
    stages = stage_count(n, twiddles.size)
    order = mx.array(bit_reversal(n))
    re, im = z[0][order], z[1][order]
    w_re, w_im = (mx.split(w, stages) for w in mx.split(twiddles.reshape(stages, -1, 2), 2, -1))
    for stage in range(stages):
        (p_re, q_re), (p_im, q_im) = (
            mx.split(a.reshape(-1, 2, 2**stage, batch), 2, 1) for a in (re, im)
        )
        c, s = (w[stage].reshape(-1, 1, 2**stage, 1) for w in (w_re, w_im))
        t_re, t_im = c * q_re - s * q_im, c * q_im + s * q_re
        re = mx.concatenate([p_re + t_re, p_re - t_re], axis=1)
        im = mx.concatenate([p_im + t_im, p_im - t_im], axis=1)
    return re.reshape(n, batch), im.reshape(n, batch)
