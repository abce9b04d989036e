"""Cases and mistakes for the maps of the Grassmann manifold."""

import numpy as np

from conformance.protocol.case import Case
from conformance.suite.manifolds import map_case, map_cases
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import generator
from refopt import Grassmann

MISTAKES = [
    *mistakes_in(
        Grassmann.project,
        (
            "grassmann-projection-by-qr",
            "project orthonormalizes by QR. The span is right, but the basis is not the nearest.",
            "nearest_frame(x)",
            "np.linalg.qr(x)[0]",
        ),
    ),
    *mistakes_in(
        Grassmann.project_tangent,
        (
            "grassmann-stiefel-projection",
            "The projection is Stiefel's, which keeps rotations within the subspace.",
            "(x.mT @ u)",
            "(x.mT @ u + u.mT @ x) / 2",
        ),
    ),
    *mistakes_in(
        Grassmann.retract,
        (
            "grassmann-retraction-by-qr",
            "The retraction is QR, which turns the basis and so leaves the momentum behind.",
            "self.project(x + shortened(u, self.max_step))",
            "np.linalg.qr(x + u)[0]",
        ),
        (
            "grassmann-step-not-shortened",
            "A step longer than max_step is taken in full.",
            "shortened(u, self.max_step)",
            "u",
        ),
    ),
    *mistakes_in(
        Grassmann.exp,
        (
            "grassmann-exp-in-principal-basis",
            "exp lacks its last factor, so even a zero tangent may change the basis.",
            ") @ right",
            ")",
        ),
    ),
    *mistakes_in(
        Grassmann.log,
        (
            "grassmann-log-of-basis",
            "Y's basis is not turned to face X's, so the result depends on the basis.",
            "y @ nearest_frame(y.mT @ x)",
            "y",
        ),
        (
            "grassmann-sines-for-angles",
            "The sines of the principal angles stand for the angles, as in the projection metric.",
            "np.arctan2(sines, cosines)",
            "sines",
        ),
        (
            "grassmann-angles-by-arccos",
            "The angles are a clipped arccos, which is far from zero for nearby subspaces.",
            "np.arctan2(sines, cosines)",
            "np.arccos(np.minimum(cosines, 0.9999))",
        ),
    ),
]

# The maps that get a case, and what each case catches.
MAPS = {
    "project": "grassmann-projection-by-qr",
    "project_tangent": "grassmann-stiefel-projection",
    "retract": "grassmann-retraction-by-qr",
    "transport": "grassmann-stiefel-projection",
    "exp": "grassmann-exp-in-principal-basis",
    "log": "grassmann-sines-for-angles",
    "distance": "grassmann-sines-for-angles",
}


def cases() -> list[Case]:
    manifold, plane = Grassmann(), np.eye(4, 2)
    x, y = manifold.random((2, 2, 7, 3), generator("grassmann"))
    u, tilt = manifold.log(x, y), np.eye(4, 2, k=-2)
    near = plane * np.cos(1e-3) + tilt * np.sin(1e-3)
    right = plane * [0.6, 0] + tilt * [0.8, 1]
    return [
        *map_cases(manifold, MAPS),
        map_case(manifold, "log", "grassmann-log-of-basis", "-far", x=x, y=y),
        map_case(manifold, "log", "grassmann-log-of-basis", "-wide", x=x.mT, y=y.mT),
        map_case(manifold, "exp", "grassmann-exp-in-principal-basis", "-long", x=x, u=16 * u),
        map_case(manifold, "retract", "grassmann-step-not-shortened", "-long-step", x=x, u=16 * u),
        map_case(manifold, "distance", "grassmann-angles-by-arccos", "-nearby", x=plane, y=near),
        map_case(
            manifold, "distance", "grassmann-sines-for-angles", "-right-angle", x=plane, y=right
        ),
    ]
