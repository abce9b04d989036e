"""Cases and mistakes for the maps of positive definite matrices."""

from typing import Any

import numpy as np

from conformance.protocol.case import Case
from conformance.suite.manifolds import map_case, map_cases
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import generator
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
        (
            "spd-step-not-shortened",
            "A step longer than 1,000 is taken in full.",
            "np.maximum(frobenius(_whiten(x, u)), self.LONGEST_STEP)",
            "self.LONGEST_STEP",
        ),
        (
            "spd-absolute-floor",
            "A step keeps eigenvalues above a fixed number, which overwrites a small matrix.",
            "return self._bounded(",
            "return SPD(min_eigenvalue=1e-6)._bounded(",
        ),
        (
            "spd-condition-of-raw-matrix",
            "A step limits the condition number of X and not that of its correlation matrix, which overwrites coordinates in small units.",
            "return self._bounded(",
            "return SPD(max_condition=1e5)._bounded(",
        ),
    ),
    *mistakes_in(
        SPD.transport,
        ("spd-no-transport", "Transport leaves the vector as it is.", "e @ v @ e.mT", "v"),
    ),
    *mistakes_in(
        SPD._bounded,
        (
            "spd-unbounded",
            "Eigenvalues have no floor.",
            "np.maximum(bounded, floor)",
            "bounded",
        ),
    ),
    *mistakes_in(
        spd._inverse_factor,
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
    x, y = SPD().random((2, 2, 3, 3), generator("spd"))
    u, sizes = SPD().log(x, y), np.array([1e-20, 1e20])[:, None, None]
    units = np.outer([1e-6, 1, 1e6], [1e-6, 1, 1e6])

    def case(name: str, catches: str, suffix: str, **chosen: Any) -> Case:
        return map_case(SPD(), name, catches, suffix, needs=("any-scale",), **chosen)

    return [
        *map_cases(SPD(), MAPS),
        case("retract", "spd-absolute-floor", "-any-scale", x=sizes * x, u=sizes * u),
        case("retract", "spd-condition-of-raw-matrix", "-any-units", x=units * x, u=units * u),
        case("retract", "spd-step-not-shortened", "-long-step", x=x, u=1e5 * y),
        case("log", "spd-whitened-by-inverse", "-any-units", x=units * x, y=units * y),
        case("distance", "spd-whitened-by-inverse", "-any-scale", x=sizes * x, y=y / sizes),
        map_case(SPD(max_condition=16), "project", "spd-unbounded", x=np.diag([1.0, -2.0, 0.0])),
    ]
