"""Products of manifolds. Each factor does its own work, so a step runs as MLX's graph."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import mlx.core as mx

import refopt
from mlx_backend.kernels.norms import root
from mlx_backend.kernels.sums import total
from mlx_backend.manifolds.counterparts import counterpart, described
from mlx_backend.manifolds.manifold import Manifold
from refopt.arrays import Shape
from refopt.manifolds.product import with_shapes


class Product(Manifold):
    """`refopt.Product` on MLX, such as `Product([(Sphere(), 3), (PoincareBall(), 5)])`."""

    SPEC = refopt.Product

    def __init__(self, factors: Sequence[tuple[Manifold | refopt.Manifold, int | Shape]]) -> None:
        given = with_shapes(factors)
        super().__init__([(described(manifold), shape) for manifold, shape in given])
        self._manifolds = [m if isinstance(m, Manifold) else counterpart(m) for m, _ in given]
        shapes = (shape for _, shape in self.spec.factors)
        vars(self)["factors"] = tuple(zip(self._manifolds, shapes, strict=True))

    def check_constant(self) -> None:
        for manifold in self._manifolds:
            manifold.check_constant()

    def _each(self, name: str, *arrays: mx.array) -> list[Any]:
        pairs = zip(self._manifolds, self.spec.parts(*arrays), strict=True)
        return [getattr(manifold, name)(*parts) for manifold, parts in pairs]

    def _joined(self, name: str, *arrays: mx.array) -> mx.array:
        alike = mx.broadcast_arrays(*arrays)
        return _side_by_side(self._each(name, *alike), alike[0])

    def project(self, x: mx.array) -> mx.array:
        return self._joined("project", x)

    def project_tangent(self, x: mx.array, u: mx.array) -> mx.array:
        return self._joined("project_tangent", x, u)

    def riemannian_gradient(self, x: mx.array, g: mx.array) -> mx.array:
        return self._joined("riemannian_gradient", x, g)

    def inner(self, x: mx.array, u: mx.array, v: mx.array) -> mx.array:
        return total(self._joined("inner", x, u, v))

    def squared_lengths(self, x: mx.array, u: mx.array) -> mx.array:
        pairs = zip(self._each("squared_lengths", x, u), self.spec.parts(u), strict=True)
        return _side_by_side([mx.broadcast_to(square, part.shape) for square, (part,) in pairs], u)

    def bounded_gradient(self, x: mx.array, g: mx.array) -> mx.array:
        return self._joined("bounded_gradient", x, g)

    def decay_gradient(self, x: mx.array) -> mx.array:
        return self._joined("decay_gradient", x)

    def retract(self, x: mx.array, u: mx.array) -> mx.array:
        return self._joined("retract", x, u)

    def transport(self, x: mx.array, y: mx.array, v: mx.array) -> mx.array:
        return self._joined("transport", x, y, v)

    def move(self, x: mx.array, v: mx.array, scale: mx.array) -> tuple[mx.array, mx.array]:
        scales, moved = self.spec.parts(mx.broadcast_to(scale, x.shape)), []
        for manifold, parts, (own,) in zip(
            self._manifolds, self.spec.parts(x, v), scales, strict=True
        ):
            per_point = tuple(map(slice, described(manifold).moment_shape(own.shape)))
            moved.append(manifold.move(parts[0], parts[1], own[per_point]))
        points, tangents = zip(*moved, strict=True)
        return _side_by_side(points, x), _side_by_side(tangents, x)

    def exp(self, x: mx.array, u: mx.array) -> mx.array:
        return self._joined("exp", x, u)

    def log(self, x: mx.array, y: mx.array) -> mx.array:
        return self._joined("log", x, y)

    def distance(self, x: mx.array, y: mx.array) -> mx.array:
        return root(total(mx.square(self._joined("distance", x, y)))).squeeze(-1)

    def contains(self, x: mx.array) -> mx.array:
        return self._joined("contains", x).all(-1)

    def random(self, shape: Shape, key: mx.array | None = None) -> mx.array:
        self.check_shape(shape)
        count = len(self.factors)
        keys = [None] * count if key is None else list(mx.random.split(key, count))
        pairs = zip(self.factors, keys, strict=True)
        parts = [manifold.random((*shape[:-1], *own), key) for (manifold, own), key in pairs]
        return _side_by_side(parts, mx.zeros(shape))

    def stabilize(self, x: mx.array, v: mx.array) -> tuple[mx.array, mx.array]:
        points, tangents = zip(*self._each("stabilize", x, v), strict=True)
        return _side_by_side(points, x), _side_by_side(tangents, x)


def _side_by_side(parts: Iterable[mx.array], like: mx.array) -> mx.array:
    batch = like.shape[:-1]
    flat = [part.reshape(*batch, math.prod(part.shape[len(batch) :])) for part in parts]
    return mx.concatenate(flat, axis=-1)
