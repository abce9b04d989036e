"""What Shampoo and SOAP share. `refopt.rules.kronecker` has the layout of a parameter."""

import mlx.core as mx

from mlx_backend.contract.moments import Moments
from mlx_backend.manifolds.frames import inner_products
from mlx_backend.manifolds.matrices import product, transposed
from refopt.rules.kronecker import Layout


def facing(side: str, a: mx.array) -> mx.array:
    """The matrices with this side as their rows. Doing it twice gives them back."""
    return a if side == "left" else transposed(a)


def accumulate(state: Moments, layout: Layout, g: mx.array, kept: mx.array, gain: mx.array) -> None:
    """Add the matrices g to the statistics of each side."""
    for side in layout.sides:
        name, columns = f"{side}_statistics", transposed(facing(side, g))
        state.put(name, kept * state[name] + gain * inner_products(columns, columns))


def multiplied(factors: dict[str, mx.array], a: mx.array) -> mx.array:
    """left · a · rightᵀ, for those of the two that there are."""
    a = product(factors["left"], a) if "left" in factors else a
    return product(a, transposed(factors["right"])) if "right" in factors else a
