"""What Stiefel and Grassmann share, since both hold their points as orthonormal matrices."""

import mlx.core as mx

from mlx_backend.manifolds import frames
from mlx_backend.manifolds.manifold import Manifold
from mlx_backend.manifolds.matrices import frobenius


class FrameManifold(Manifold):
    """The maps that do not depend on which frames count as the same point."""

    def distance(self, x: mx.array, y: mx.array) -> mx.array:
        return frobenius(self.log(x, y)).squeeze((-2, -1))

    def contains(self, x: mx.array) -> mx.array:
        return frames.is_frame(x, self.spec.SLACK)

    def stabilize(self, x: mx.array, v: mx.array) -> tuple[mx.array, mx.array]:
        x = frames.polished(x)
        return x, self.project_tangent(x, v)
