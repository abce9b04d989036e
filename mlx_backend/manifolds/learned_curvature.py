"""Hyperbolic space as a module, whose one parameter is the logarithm of the curvature."""

import functools
import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_backend.kernels.dtypes import widened
from mlx_backend.manifolds.hyperbolic import Hyperbolic
from mlx_backend.manifolds.manifold import Manifold
from refopt.manifolds.manifold import MAPS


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

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = (vars(kind) for kind in cls.__mro__ if kind is not LearnedCurvature)
        if overridden := sorted({*MAPS, "curvature", "manifold"} & set().union(*own)):
            raise TypeError(
                f"an optimizer would not call {cls.__name__}.{overridden[0]}: "
                "override maps in a subclass of the manifold, and wrap that"
            )

    @property
    def curvature(self) -> mx.array:
        """The present curvature without its sign: c for the ball, and 1 / k for Lorentz."""
        return mx.exp(widened(self[self._name]))

    @property
    def manifold(self) -> Manifold:
        """The manifold at the present curvature."""
        return self._start.with_curvature(self.curvature)

    def __getattr__(self, name: str) -> Any:
        if name in self or name.startswith("_") or "_start" not in vars(self):
            return super().__getattr__(name)
        found = getattr(self.manifold, name)
        # A layer may keep a map, and must then get the curvature of each call.
        return functools.partial(self._call, name) if callable(found) else found

    def _call(self, name: str, /, *args: Any, **named: Any) -> Any:
        return getattr(self.manifold, name)(*args, **named)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name != self._name:
            raise AttributeError(f"only {self._name} can be set on a LearnedCurvature, not {name}")
        is_number = not name.startswith("_") and not isinstance(value, mx.array)
        super().__setattr__(name, mx.array(float(value)) if is_number else value)

    def _extra_repr(self) -> str:
        return f"{self._start!r}, name={self._name!r}"
