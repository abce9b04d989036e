"""Cases and mistakes for the maps of the sphere."""

import numpy as np

from conformance.protocol.case import Case
from conformance.suite.manifolds import map_case, map_cases
from conformance.suite.mistakes import mistakes_in
from refopt import Sphere

MISTAKES = [
    *mistakes_in(
        Sphere.distance,
        (
            "sphere-distance-by-arccos",
            "The distance is a clipped arccos, which is far from zero for nearby points.",
            "2 * np.arctan2(norm(x - y), norm(x + y))",
            "np.arccos(np.clip(dot(x, y), -0.9999, 0.9999))",
        ),
        (
            "sphere-chord-distance",
            "The distance is the straight line and not the arc.",
            "2 * np.arctan2(norm(x - y), norm(x + y))",
            "norm(x - y)",
        ),
    ),
    *mistakes_in(
        Sphere.exp,
        (
            "sphere-exp-is-retraction",
            "exp is only the retraction.",
            "x * np.cos(angle) + u * ratio(np.sin(angle), angle, at_zero=1)",
            "self.retract(x, u)",
        ),
    ),
    *mistakes_in(
        Sphere.project_tangent,
        (
            "sphere-no-projection",
            "The radial part of a vector is not removed.",
            "u - dot(x, u) * x",
            "u",
        ),
    ),
    *mistakes_in(
        Sphere.project,
        (
            "sphere-norm-of-batch",
            "The whole batch is normalized together.",
            "norm(x)",
            "np.linalg.norm(x)",
        ),
        (
            "sphere-norm-with-eps",
            "The norm has a floor, so a tiny vector does not reach the sphere.",
            "x / norm(x)",
            "x / norm(x) * np.minimum(top / 1e-12, 1)",
        ),
        (
            "sphere-zero-not-projected",
            "A vector of zeros is divided by its norm.",
            "np.arange(x.shape[-1]) == 0",
            "x",
        ),
    ),
    *mistakes_in(
        Sphere.log,
        (
            "sphere-antipode-zero",
            "log gives zero at the antipode, and not a tangent of length π.",
            "self.project_tangent(x, axis)",
            "0",
        ),
    ),
]

# The maps that get a case, and what each case catches.
MAPS = {
    "project": "sphere-norm-of-batch",
    "project_tangent": "sphere-no-projection",
    "exp": "sphere-exp-is-retraction",
    "log": "sphere-chord-distance",
    "distance": "sphere-chord-distance",
}


def cases() -> list[Case]:
    sizes, pole = np.array([[1e-30], [1e30]]), np.array([[0, -1.0, 0]])
    scale, tie = ("any-scale",), ("tie-break",)
    return [
        *map_cases(Sphere(), MAPS),
        map_case(
            Sphere(),
            "project",
            "sphere-norm-with-eps",
            "-any-scale",
            needs=scale,
            x=sizes * [3, -4],
        ),
        map_case(Sphere(), "project", "sphere-zero-not-projected", "-zero", needs=tie, x=0 * pole),
        map_case(Sphere(), "log", "sphere-antipode-zero", "-antipode", needs=tie, x=pole, y=-pole),
        map_case(
            Sphere(),
            "distance",
            "sphere-distance-by-arccos",
            "-nearby",
            x=[[1.0, 0]],
            y=[[np.cos(1e-3), np.sin(1e-3)]],
        ),
    ]
