"""Rotary position encoding whose angles are exact at any position, without float64."""

from mlx_backend.rotary.encoding import RotaryEncoding

__all__ = ["RotaryEncoding"]
