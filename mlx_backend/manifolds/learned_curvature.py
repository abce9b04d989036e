"""Hyperbolic space as a module, whose one parameter is the logarithm of the curvature."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_backend.manifolds.hyperbolic import Hyperbolic
from mlx_backend.manifolds.manifold import Manifold


class LearnedCurvature(nn.Module):
    """A ball or a Lorentz model whose curvature is trained. It has all of that manifold's maps.

    Make it an attribute of your model, and give it to a Riemannian optimizer as the manifold of
    the points that lie on it. `refopt.LearnedCurvature` says what a step then does.

    Args:
        manifold: It has the bounds, and the curvature to start from.
        name: The name of the parameter. If a model has several curvatures, each needs its own.
    """

    def __init__(self, manifold: Hyperbolic, name: str = "log_curvature") -> None:
        super().__init__()
        if not isinstance(manifold, Hyperbolic):
            raise TypeError(f"expected mlx_backend's PoincareBall or Lorentz, got {manifold!r:.60}")
        manifold.check_constant()
        if not name.isidentifier() or name.startswith("_") or hasattr(manifold, name):
            raise ValueError(f"{name!r} cannot be the name of the curvature's parameter")
        vars(self).update(_start=manifold, _name=name)
        self[name] = mx.array(math.log(manifold.spec.curvature))

    @property
    def curvature(self) -> mx.array:
        """The present curvature without its sign: c for the ball, and 1 / k for Lorentz."""
        return mx.exp(self[self._name])

    @property
    def manifold(self) -> Manifold:
        """The manifold at the present curvature."""
        return self._start.with_curvature(self.curvature)

    def __getattr__(self, name: str) -> Any:
        if name in self or name.startswith("_") or "_start" not in vars(self):
            return super().__getattr__(name)
        return getattr(self.manifold, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name != self._name:
            raise AttributeError(f"only {self._name} can be set on a LearnedCurvature, not {name}")
        super().__setattr__(name, value)

    def _extra_repr(self) -> str:
        return f"{self._start!r}, name={self._name!r}"
