"""The stages of a butterfly network, forward and backward, on complex columns [n, batch]."""

import mlx.core as mx

from mlx_backend.kernels.sums import total
from mlx_backend.kernels.workarounds import slices
from refopt.butterfly import stage_count


def stages_of(twiddles: mx.array, n: int) -> list[mx.array]:
    """Each stage's complex twiddles, as [blocks, 1, span, 1]."""
    pairs = twiddles.reshape(stage_count(n, twiddles.size), -1, 2)
    rows = pairs[..., 0] + 1j * pairs[..., 1]
    return [rows[s : s + 1].reshape(-1, 1, 2**s, 1) for s in range(len(rows))]


def bit_reversal(n: int) -> mx.array:
    """The numbers below n, each with its bits in reverse order."""
    order = [0]
    while len(order) < n:
        order = [2 * i + bit for bit in (0, 1) for i in order]
    return mx.array(order)


def forward(stages: list[mx.array], z: mx.array, for_autodiff: bool = False) -> list[mx.array]:
    """The values before each stage and after the last, from rows in bit-reversed order."""
    values = [z]
    for w in stages:
        p, q = _ends(values[-1], w)
        turned = w * q
        ends = [p + turned, p - turned]
        # The gradient of a concatenation is two views, and that of `_joined` is four kernels.
        values.append(mx.concatenate(ends, axis=1) if for_autodiff else _joined(*ends))
    return [*values[:-1], values[-1].reshape(z.shape)]


def backward(
    stages: list[mx.array], values: list[mx.array], g: mx.array
) -> tuple[mx.array, mx.array]:
    """From the gradient of the last value to those of the twiddles, as pairs, and of the first."""
    sums = []
    for w, z in zip(stages[::-1], values[-2::-1], strict=True):
        upper, lower = _ends(g, w)
        difference = upper - lower
        sums.append(total((difference * mx.conj(_ends(z, w)[1])).flatten(0, 2)))
        g = _joined(upper + lower, mx.conj(w) * difference)
    of_twiddles = mx.concatenate(sums[::-1])
    pairs = mx.concatenate([mx.real(of_twiddles), mx.imag(of_twiddles)], axis=-1)
    return pairs, g.reshape(values[0].shape)


def _ends(z: mx.array, w: mx.array) -> list[mx.array]:
    """The two ends of the butterflies that have these twiddles."""
    return slices(z.reshape(len(w), 2, w.shape[2], z.shape[-1]), 2, axis=1)


def _joined(upper: mx.array, lower: mx.array) -> mx.array:
    """The inverse of `_ends`. Unlike a concatenation, it makes a stage one kernel."""
    return mx.where(mx.array([[[True]], [[False]]]), upper, lower)
