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
from refopt.validation import choose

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


def manifold_named(name: str) -> Manifold:
    """The manifold of this name, in any case, among those that need no arguments."""
    kinds = Euclidean, Grassmann, Lorentz, PoincareBall, SPD, Sphere, Stiefel
    by_name = {kind.__name__: kind for kind in kinds}
    return by_name[choose("manifold", name, by_name)]()
