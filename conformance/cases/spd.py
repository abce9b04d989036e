"""Cases and mistakes for the maps of positive definite matrices."""

import numpy as np

from conformance.protocol.case import Case
from conformance.suite.manifolds import map_case, map_cases
from conformance.suite.mistakes import mistakes_in
from refopt import SPD
from refopt.manifolds import spd

MISTAKES = [
    *mistakes_in(
        SPD.riemannian_gradient,
        ("spd-euclidean-gradient", "The gradient is only symmetrized.", "x @ sym(g) @ x", "g"),
    ),
    *mistakes_in(
        SPD.retract,
        (
            "spd-first-order-retraction",
            "The retraction lacks its second-order term.",
            " / 2",
            " * 0",
        ),
    ),
    *mistakes_in(
        SPD.transport,
        ("spd-no-transport", "Transport leaves the vector as it is.", "e @ v @ e.mT", "v"),
    ),
    *mistakes_in(
        SPD.project,
        (
            "spd-unbounded",
            "Eigenvalues have no floor.",
            "np.maximum(values, np.maximum(floor, self.min_eigenvalue))",
            "values",
        ),
    ),
    *mistakes_in(
        spd._whiten,
        (
            "spd-whitened-by-inverse",
            "Whitening uses X⁻¹ where it needs X^(−1/2).",
            "np.sqrt(values)",
            "values",
        ),
    ),
]

# The maps that get a case, and what each case catches.
MAPS = {
    "riemannian_gradient": "spd-euclidean-gradient",
    "retract": "spd-first-order-retraction",
    "transport": "spd-no-transport",
} | dict.fromkeys(["exp", "log", "distance"], "spd-whitened-by-inverse")


def cases() -> list[Case]:
    return [
        *map_cases(SPD(), MAPS),
        map_case(SPD(max_condition=16), "project", "spd-unbounded", x=np.diag([1.0, -2.0, 0.0])),
    ]
