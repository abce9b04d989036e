"""Cases and mistakes for the maps of the Stiefel manifold."""

from typing import Any

import numpy as np

from conformance.protocol.case import Case
from conformance.suite.manifolds import map_case, map_cases
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import generator, ordinary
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
        (
            "stiefel-wide-as-tall",
            "A wide matrix gets the formula for orthonormal columns, though it has orthonormal rows.",
            "x @ sym(x.mT @ u)",
            "sym(u @ x.mT) @ x",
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
            "shortened(u, self.max_step)",
            "u",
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
        (
            "stiefel-exp-unrotated",
            "exp lacks its last factor, expm(−XᵀU).",
            " @ expm(-x.mT @ u)",
            "",
        ),
    ),
    *mistakes_in(
        Stiefel.project,
        (
            "stiefel-projection-by-qr",
            "project orthonormalizes by QR, which is not the nearest point.",
            "nearest_frame(x)",
            "np.linalg.qr(x)[0]",
        ),
        (
            "stiefel-zero-stays-zero",
            "project leaves singular values of zero as they are, so its result is no frame.",
            "nearest_frame(x)",
            "nearest_frame(x) * np.any(x)",
        ),
        (
            "stiefel-projection-with-eps",
            "project adds an eps to XᵀX, so a tiny matrix does not reach the manifold.",
            "nearest_frame(x)",
            "nearest_frame(x) * frobenius(x) / np.sqrt(frobenius(x) ** 2 + 1e-12)",
        ),
    ),
    *mistakes_in(
        Stiefel.log,
        (
            "stiefel-log-is-projection",
            "log is the tangent part of Y − X, which is right only for nearby points.",
            "return u",
            "return self.project_tangent(x, y - x)",
        ),
    ),
]

# The maps that get a case, and what each case catches.
MAPS = {
    "project": "stiefel-projection-by-qr",
    "project_tangent": "stiefel-grassmann-projection stiefel-canonical-projection",
    "retract": "stiefel-other-retraction stiefel-cayley-too-fast",
    "exp": "stiefel-exp-unrotated",
    "log": "stiefel-log-is-projection",
}


def cases() -> list[Case]:
    frame, push = np.eye(3, 2), np.array([[0, 8], [-8, 0], [12, 4.0]])
    rng = generator("stiefel")
    x, y = Stiefel().random((2, 2, 5, 3), rng)
    g = ordinary(rng, x.shape)
    u, sizes = Stiefel().project_tangent(x, g), np.array([1e-30, 1e30])[:, None, None]

    def case(name: str, catches: str, suffix: str, need: str, **chosen: Any) -> Case:
        return map_case(Stiefel(), name, catches, suffix, needs=(need,), **chosen)

    return [
        *map_cases(Stiefel(), MAPS),
        case("project", "stiefel-zero-stays-zero", "-zero", "tie-break", x=0 * frame),
        case("project", "stiefel-projection-with-eps", "-any-scale", "any-scale", x=sizes * g),
        case("project_tangent", "stiefel-wide-as-tall", "-wide", "wide", x=x.mT, u=g.mT),
        case("retract", "stiefel-other-retraction", "-wide", "wide", x=x.mT, u=u.mT),
        case("exp", "stiefel-exp-unrotated", "-long", "far-pairs", x=x, u=16 * u),
        case("log", "stiefel-log-is-projection", "-far", "far-pairs", x=x, y=y),
        case("distance", "stiefel-log-is-projection", "-far", "far-pairs", x=x, y=y),
        map_case(
            Stiefel(retraction="qr"), "retract", "stiefel-qr-signs stiefel-other-retraction", "-qr"
        ),
        map_case(Stiefel(), "retract", "stiefel-step-not-shortened", "-long-step", x=frame, u=push),
    ]
