"""The trust ratio of LAMB and LARS, formed so that nothing leaves the range of float32."""

import mlx.core as mx

from mlx_backend.kernels.norms import norm
from mlx_backend.kernels.workarounds import fusion_barrier


def tensor_norm(a: mx.array) -> mx.array:
    """‖a‖ over all elements."""
    return norm(a.flatten(), 1).reshape(())


def trusted(
    u: mx.array,
    rate: mx.array,
    size: mx.array,
    length: mx.array,
    trust: mx.array | float = 1.0,
    eps: mx.array | float = 0.0,
) -> mx.array:
    """rate · u · trust · size / (length + eps), or rate · u if the size or the length is 0.

    u is divided first, since the ratio alone can overflow.
    """
    is_plain = (size == 0) | (length == 0)
    divisor, factor = (
        mx.where(is_plain, 1, length + eps),
        rate * mx.where(is_plain, 1, trust * size),
    )
    return u / fusion_barrier(divisor) * fusion_barrier(factor)
