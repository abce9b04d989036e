"""A step's work for learned curvatures. `refopt.LearnedCurvature` has the equations."""

from collections import defaultdict
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn

import refopt
from mlx_backend.engine.trees import GivenRows, locate
from mlx_backend.kernels.dtypes import dtype_name, widened
from mlx_backend.kernels.sums import total
from mlx_backend.manifolds import counterpart
from refopt import trees
from refopt.manifolds.stand_ins import check_log_curvature, refuse_frozen_points
from refopt.trees import Tree


class Curvature(NamedTuple):
    """One learned curvature, and the parameters of a step that lie on it.

    Attributes:
        path: That of its logarithm.
        position: Where that is among the parameters that step, or None if it is frozen.
        points: The manifold of each parameter with points, by its position.
    """

    path: str
    position: int | None
    points: dict[int, Any]

    def logarithm(self, parameters: Tree) -> mx.array:
        """Its present value."""
        owner, key = locate(parameters, self.path)
        check_log_curvature(self.path, owner[key].shape, dtype_name(owner[key].dtype))
        return owner[key]

    def complete_gradient(self, xs: list[mx.array], gs: list[Any]) -> None:
        """Add to the logarithm's gradient what the scaling of the points does to the loss."""
        if self.position is not None:
            through_points = sum(_product(xs[position], gs[position]) for position in self.points)
            gs[self.position] = gs[self.position] - through_points / 2

    def rescale(self, xs: list[mx.array], new: list[mx.array]) -> None:
        """Let the new points follow the new curvature."""
        if self.position is not None:
            before, after = xs[self.position], new[self.position]
            factor, curvature = mx.exp((before - after) / 2), mx.exp(after)
            for position, manifold in self.points.items():
                x = new[position]
                moved = manifold.with_curvature(curvature).project(x * factor).astype(x.dtype)
                new[position] = mx.where(after == before, x, moved)


def curvatures_of(
    settings: refopt.Optimizer, paths: list[str], parameters: Tree, holders: dict[str, str]
) -> dict[str, Curvature]:
    """By name, the learned curvatures of a step in which the parameters at these paths move."""
    if not settings.curvature_names:
        return {}
    leaves = {holders.get(path, path): x for path, x in trees.flatten(parameters).items()}
    by_curvature: dict[str, dict[str, refopt.LearnedCurvature]] = defaultdict(dict)
    arrays = {path: x for path, x in leaves.items() if isinstance(x, mx.array)}
    for path, learned in settings.on_learned_curvatures(arrays).items():
        by_curvature[learned.path_among(arrays)][path] = learned
    position, found = {path: i for i, path in enumerate(paths)}, {}
    for path, points in by_curvature.items():
        refuse_frozen_points(path, points, paths)
        moving = {position[p]: counterpart(m) for p, m in points.items() if p in position}
        if moving and path not in position and _is_trainable(path, parameters):
            raise ValueError(
                f"the curvature {path!r} has no gradient here, so its points could not follow it. "
                "Give it to the same optimizer, in a Group if need be, or freeze it"
            )
        found[trees.last_key(path)] = Curvature(path, position.get(path), moving)
    return found


def manifold_among(spec: refopt.Manifold, parameters: Tree) -> Any:
    """The backend's manifold as it is now, or None if these parameters lack its curvature."""
    if not isinstance(spec, refopt.LearnedCurvature):
        return counterpart(spec)
    named = [x for p, x in trees.flatten(parameters).items() if trees.last_key(p) == spec.name]
    if len(set(map(id, named))) != 1 or named[0].ndim or named[0].dtype.size < 4:
        return None  # the step says what is wrong
    return counterpart(spec).with_curvature(mx.exp(named[0]))


def _is_trainable(path: str, parameters: Tree) -> bool:
    is_module = isinstance(parameters, mlx.nn.Module)
    return is_module and path in trees.flatten(parameters.trainable_parameters())


def _product(x: mx.array, g: Any) -> mx.array:
    """Σ g · x. The step will refuse or ignore a row that is out of range."""
    if isinstance(g, GivenRows):
        inside = (g.indices >= 0) & (g.indices < len(x))
        values = mx.where(inside.reshape(inside.shape + (1,) * (x.ndim - 1)), g.values, 0)
        x, g = x[mx.where(inside, g.indices, 0)], values
    return total((x * widened(g)).flatten()).squeeze()
