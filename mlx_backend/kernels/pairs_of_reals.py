"""Complex arrays as float32 pairs along a new last axis, and back. Neither is a copy.

A view has no gradient in MLX, so each of the two is given the other as its gradient.
"""

from typing import Any

import mlx.core as mx


def _as_pairs(z: mx.array) -> mx.array:
    return z[..., None].view(mx.float32)


def _as_complex(pairs: mx.array) -> mx.array:
    return pairs.view(mx.complex64).squeeze(-1)


as_pairs: Any = mx.custom_function(_as_pairs)
as_complex: Any = mx.custom_function(_as_complex)
as_pairs.vjp(lambda _, cotangent, __: as_complex(cotangent))
as_complex.vjp(lambda _, cotangent, __: as_pairs(cotangent))
