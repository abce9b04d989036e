"""One file per manifold."""

from refopt.manifolds.euclidean import Euclidean
from refopt.manifolds.grassmann import Grassmann
from refopt.manifolds.lorentz import Lorentz
from refopt.manifolds.manifold import Manifold
from refopt.manifolds.poincare_ball import PoincareBall
from refopt.manifolds.product import Product
from refopt.manifolds.spd import SPD
from refopt.manifolds.sphere import Sphere
from refopt.manifolds.stand_ins import LearnedCurvature
from refopt.manifolds.stiefel import Stiefel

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
]
