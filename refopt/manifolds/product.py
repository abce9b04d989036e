"""Products of manifolds: a point is one point of each factor, side by side in one vector.

Gu, Sala, Gunel and Ré (2019), "Learning Mixed-Curvature Representations in Product Spaces".
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refopt.arrays import Array, Shape
from refopt.manifolds.manifold import Manifold
from refopt.manifolds.stand_ins import LearnedCurvature
from refopt.validation import PositiveCount


@dataclass(frozen=True)
class Product(Manifold):
    """Each map works on each factor's part of the last axis, and squared lengths add up.

    Args:
        factors: Pairs of a manifold and the length or shape of its part. A matrix lies in its
            part row by row.

    >>> from refopt import Euclidean, Sphere
    >>> Product([(Sphere(), 2), (Euclidean(), 1)]).project(np.array([3.0, 4.0, 7.0]))
    array([0.6, 0.8, 7. ])
    """

    factors: tuple[tuple[Manifold, tuple[PositiveCount, ...]], ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "factors", with_shapes(self.factors))
        super().__post_init__()
        if not self.factors:
            raise ValueError("a Product needs at least one factor")
        for manifold, shape in self.factors:
            if isinstance(manifold, LearnedCurvature):
                raise TypeError("a learned curvature is no factor: give its points a parameter")
            manifold.check_shape(shape)

    @property
    def is_code(self) -> bool:
        """Whether a factor is."""
        return any(manifold.is_code for manifold, _ in self.factors)

    def parts(self, *arrays: Any) -> Iterator[list[Any]]:
        """For each factor, its part of each array, in the factor's shape."""
        for array in arrays:
            self.check_shape(array.shape)
        shapes = [shape for _, shape in self.factors]
        bounds = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
        for shape, (start, end) in zip(shapes, bounds, strict=True):
            yield [a[..., start:end].reshape(a.shape[:-1] + shape) for a in arrays]

    def _each(self, name: str, *arrays: Array) -> list[Any]:
        pairs = zip(self.factors, self.parts(*arrays), strict=True)
        return [getattr(manifold, name)(*parts) for (manifold, _), parts in pairs]

    def _joined(self, name: str, *arrays: Array) -> Array:
        alike = np.broadcast_arrays(*arrays, subok=True)
        return _side_by_side(self._each(name, *alike), alike[0].shape[:-1])

    def project(self, x: Array) -> Array:
        """Each part is projected."""
        return self._joined("project", x)

    def project_tangent(self, x: Array, u: Array) -> Array:
        """Each part is projected."""
        return self._joined("project_tangent", x, u)

    def riemannian_gradient(self, x: Array, g: Array) -> Array:
        """That of each part."""
        return self._joined("riemannian_gradient", x, g)

    def inner(self, x: Array, u: Array, v: Array) -> Array:
        """The sum of the factors' inner products."""
        return np.sum(self._joined("inner", x, u, v), axis=-1, keepdims=True)

    def squared_lengths(self, x: Array, u: Array) -> Array:
        """Each factor's own, repeated for its coordinates, so that each has its own step size."""
        pairs = zip(self._each("squared_lengths", x, u), self.parts(u), strict=True)
        squares = [np.broadcast_to(square, part.shape, subok=True) for square, (part,) in pairs]
        return _side_by_side(squares, u.shape[:-1])

    def bounded_gradient(self, x: Array, g: Array) -> Array:
        """That of each part."""
        return self._joined("bounded_gradient", x, g)

    def decay_gradient(self, x: Array) -> Array:
        """That of each part."""
        return self._joined("decay_gradient", x)

    def retract(self, x: Array, u: Array) -> Array:
        """Each part follows its factor's retraction."""
        return self._joined("retract", x, u)

    def transport(self, x: Array, y: Array, v: Array) -> Array:
        """That of each part."""
        return self._joined("transport", x, y, v)

    def exp(self, x: Array, u: Array) -> Array:
        """That of each part."""
        return self._joined("exp", x, u)

    def log(self, x: Array, y: Array) -> Array:
        """That of each part."""
        return self._joined("log", x, y)

    def distance(self, x: Array, y: Array) -> Array:
        """The root of the sum of the factors' squared distances."""
        return np.sqrt(np.sum(self._joined("distance", x, y) ** 2, axis=-1))

    def contains(self, x: Array) -> Array:
        """Each part lies on its factor."""
        return np.all(self._joined("contains", x), axis=-1)

    def random(self, shape: Shape, rng: np.random.Generator) -> Array:
        """A random point of each factor."""
        self.check_shape(shape)
        batch = tuple(shape[:-1])
        return _side_by_side([m.random(batch + own, rng) for m, own in self.factors], batch)

    def stabilize(self, x: Array, v: Array) -> tuple[Array, Array]:
        """That of each part."""
        points, tangents = zip(*self._each("stabilize", x, v), strict=True)
        return _side_by_side(points, x.shape[:-1]), _side_by_side(tangents, x.shape[:-1])

    def moment_shape(self, shape: Shape) -> Shape:
        """There is a second moment for each coordinate."""
        return shape

    def check_shape(self, shape: Shape) -> None:
        """The last axis is as long as the parts together."""
        length = sum(math.prod(own) for _, own in self.factors)
        if tuple(shape[-1:]) != (length,):
            raise ValueError(
                f"this Product needs a last axis of length {length}, got shape {shape}"
            )


def with_shapes(factors: Any) -> list[tuple[Any, Any]]:
    """The pairs, with a shape in place of each length."""
    pairs = factors if isinstance(factors, list | tuple) else [factors]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise TypeError(f"factors must be a list of (manifold, length), got {factors!r:.80}")
    return [(m, size if isinstance(size, list | tuple) else (size,)) for m, size in pairs]


def _side_by_side(parts: Iterable[Array], batch: Shape) -> Array:
    flat = [part.reshape(*batch, math.prod(part.shape[len(batch) :])) for part in parts]
    return np.concatenate(flat, axis=-1)
