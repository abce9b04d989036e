"""The trust ratio makes the length of a tensor's step proportional to the tensor's own norm."""

import numpy as np

from refopt.arrays import Array


def tensor_norm(a: Array) -> Array:
    """‖a‖ over all elements."""
    return np.sqrt(np.sum(a * a))


def trust_ratio(size: Array, length: Array, eps: float = 0.0) -> Array | float:
    """size / (length + eps), or 1 if either is 0, so that a tensor of zeros can start to move."""
    return 1.0 if size == 0 or length == 0 else size / (length + eps)
