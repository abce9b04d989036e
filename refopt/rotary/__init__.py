"""Rotary position encoding turns each pair of channels by an angle that grows with position.

Pair i at position p turns by p · theta[i]. The dot product of a query and a key then depends on
their positions only through the difference.

Su et al. (2021), "RoFormer: Enhanced Transformer with Rotary Position Embedding".
"""

from refopt.rotary.axes import interleaved, sectioned
from refopt.rotary.encoding import RotaryEncoding

__all__ = ["RotaryEncoding", "interleaved", "sectioned"]
