"""Cases and mistakes for the maps of the Stiefel manifold."""

import numpy as np

from conformance.protocol.case import Case
from conformance.suite.manifolds import map_case, map_cases
from conformance.suite.mistakes import mistakes_in
from refopt import Stiefel

MISTAKES = [
    *mistakes_in(
        Stiefel.project_tangent,
        (
            "stiefel-grassmann-projection",
            "The projection removes all of XXᵀU, and so every rotation within the span of X.",
            "sym(x.mT @ u)",
            "(x.mT @ u)",
        ),
        (
            "stiefel-canonical-projection",
            "The projection is U − XUᵀX, which doubles rotations.",
            "sym(x.mT @ u)",
            "(u.mT @ x)",
        ),
    ),
    *mistakes_in(
        Stiefel.retract,
        (
            "stiefel-other-retraction",
            "The retraction is QR where it should be polar, or the reverse.",
            "== 'polar'",
            "!= 'polar'",
        ),
        (
            "stiefel-qr-signs",
            "The columns of Q are not flipped to make R's diagonal positive.",
            "< 0, -1, 1)",
            "< 0, 1, 1)",
        ),
        (
            "stiefel-step-not-shortened",
            "A step longer than max_step is taken in full.",
            "np.maximum(frobenius(u), self.max_step)",
            "self.max_step",
        ),
        (
            "stiefel-cayley-too-fast",
            "The Cayley map of UXᵀ − XUᵀ is used, which turns within the span of X twice too fast.",
            "if self.retraction == 'polar':",
            "a = (u @ x.mT - x @ u.mT) / 2; i = np.eye(a.shape[-1]); return np.linalg.solve(i - a, (i + a) @ x)\n    if False:",
        ),
    ),
    *mistakes_in(
        Stiefel.exp,
        ("stiefel-exp-unrotated", "exp lacks its last factor, expm(−A).", " @ expm(-a)", ""),
    ),
    *mistakes_in(
        Stiefel.project,
        (
            "stiefel-projection-by-qr",
            "project orthonormalizes by QR, which is not the nearest point.",
            "left @ right",
            "np.linalg.qr(x)[0]",
        ),
    ),
]

# The maps that get a case, and what each case catches.
MAPS = {
    "project": "stiefel-projection-by-qr",
    "project_tangent": "stiefel-grassmann-projection stiefel-canonical-projection",
    "retract": "stiefel-other-retraction stiefel-cayley-too-fast",
    "exp": "stiefel-exp-unrotated",
    "log": "stiefel-exp-unrotated",
}


def cases() -> list[Case]:
    frame, push = np.eye(3, 2), np.array([[0, 8], [-8, 0], [12, 4.0]])
    return [
        *map_cases(Stiefel(), MAPS),
        map_case(
            Stiefel(retraction="qr"), "retract", "stiefel-qr-signs stiefel-other-retraction", "-qr"
        ),
        map_case(Stiefel(), "retract", "stiefel-step-not-shortened", "-long-step", x=frame, u=push),
    ]
