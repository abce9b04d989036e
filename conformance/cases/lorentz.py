"""Cases and mistakes for the maps of the Lorentz model."""

import numpy as np

from conformance.protocol.case import Case
from conformance.suite.manifolds import map_case, map_cases
from conformance.suite.mistakes import mistakes_in
from refopt import Lorentz

MISTAKES = [
    *mistakes_in(
        Lorentz.riemannian_gradient,
        (
            "lorentz-time-not-negated",
            "The gradient's first coordinate is not negated.",
            "-g[..., :1]",
            "g[..., :1]",
        ),
    ),
    *mistakes_in(
        Lorentz.chord,
        (
            "lorentz-product-cancels",
            "The Lorentz product is formed directly, which cancels in float32 away from the origin.",
            "radial + norm(s) * norm(t) * dot(turn, turn)",
            "abs(2 * (np.float32(x[..., :1] * y[..., :1]) - np.float32(dot(s, t)) - self.k)).astype(float)",
        ),
    ),
    *mistakes_in(
        Lorentz.transport,
        (
            "lorentz-transport-by-projection",
            "Transport only projects, which changes lengths.",
            "self.tangent(y, (v + share * (x + y))[..., 1:])",
            "self.project_tangent(y, v)",
        ),
    ),
    *mistakes_in(
        Lorentz.time,
        ("lorentz-curvature-ignored", "The time coordinate ignores k.", "self.k +", "1 +"),
    ),
    *mistakes_in(
        Lorentz.project,
        (
            "lorentz-unbounded",
            "Points are not kept within max_radius.",
            "np.maximum(norm(x[..., 1:]), limit)",
            "limit",
        ),
    ),
]

# The maps that get a case, and what each case catches.
MAPS = {
    "riemannian_gradient": "lorentz-time-not-negated",
    "transport": "lorentz-transport-by-projection",
} | dict.fromkeys(["project", "exp", "log", "distance"], "lorentz-curvature-ignored")


def cases() -> list[Case]:
    def on_ray(radius: float) -> list[list[float]]:
        return [[np.cosh(radius), 0.6 * np.sinh(radius), 0.8 * np.sinh(radius)]]

    return [
        *map_cases(Lorentz(k=4), MAPS),
        map_case(
            Lorentz(), "distance", "lorentz-product-cancels", "-far-out", x=on_ray(8), y=on_ray(8.1)
        ),
        map_case(
            Lorentz(), "project", "lorentz-unbounded", "-too-far", needs=("bounds",), x=on_ray(14)
        ),
    ]
