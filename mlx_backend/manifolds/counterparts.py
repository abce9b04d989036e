"""Between the backend's manifolds and the reference's, which an optimizer's settings hold."""

from typing import Any

import refopt
from mlx_backend.manifolds.learned_curvature import LearnedCurvature
from mlx_backend.manifolds.manifold import IMPLEMENTATIONS, Manifold
from refopt.manifolds.stand_ins import CustomManifold


def counterpart(spec: refopt.Manifold) -> Any:
    """The backend's manifold for this one. A learned curvature has its starting value."""
    if isinstance(spec, refopt.LearnedCurvature):
        return counterpart(spec.manifold)
    if isinstance(spec, CustomManifold):
        return spec.maps
    if type(spec) not in IMPLEMENTATIONS:
        raise TypeError(
            f"the backend cannot run the NumPy maps of {type(spec).__name__}: "
            "derive the class from a manifold of mlx_backend"
        )
    return IMPLEMENTATIONS[type(spec)](**spec.settings())


def described(value: Any) -> Any:
    """What stands for a backend manifold in the reference. Any other value is returned as it is."""
    if isinstance(value, LearnedCurvature):
        return refopt.LearnedCurvature(described(value._start), value._name)
    if not isinstance(value, Manifold):
        return value
    if IMPLEMENTATIONS.get(type(value.spec)) is type(value):
        return value.spec
    return CustomManifold(type(value).__name__, value.spec, value.POINT_AXES, value)


def spec_of(value: Any) -> Any:
    """`described`, for an optimizer. It raises if that could not step on the manifold."""
    if isinstance(value, Manifold):
        value.check_constant()
    elif isinstance(value, refopt.Manifold):
        counterpart(value)
    return described(value)
