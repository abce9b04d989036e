"""One file per manifold, as in `refopt.manifolds`, which has the formulas."""

from mlx_backend.manifolds.counterparts import counterpart, spec_of
from mlx_backend.manifolds.euclidean import Euclidean
from mlx_backend.manifolds.grassmann import Grassmann
from mlx_backend.manifolds.learned_curvature import LearnedCurvature
from mlx_backend.manifolds.lorentz import Lorentz
from mlx_backend.manifolds.manifold import Manifold
from mlx_backend.manifolds.poincare_ball import PoincareBall
from mlx_backend.manifolds.product import Product
from mlx_backend.manifolds.spd import SPD
from mlx_backend.manifolds.sphere import Sphere
from mlx_backend.manifolds.stiefel import Stiefel

__all__ = [
    "SPD",
    "Euclidean",
    "Grassmann",
    "LearnedCurvature",
    "Lorentz",
    "Manifold",
    "PoincareBall",
    "Product",
    "Sphere",
    "Stiefel",
    "counterpart",
    "spec_of",
]
