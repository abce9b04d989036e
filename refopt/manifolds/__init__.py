"""One file per manifold."""

from refopt.manifolds.euclidean import Euclidean
from refopt.manifolds.lorentz import Lorentz
from refopt.manifolds.manifold import Manifold
from refopt.manifolds.poincare_ball import PoincareBall
from refopt.manifolds.spd import SPD
from refopt.manifolds.sphere import Sphere
from refopt.manifolds.stiefel import Stiefel

__all__ = ["SPD", "Euclidean", "Lorentz", "Manifold", "PoincareBall", "Sphere", "Stiefel"]
