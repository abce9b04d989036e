"""Cases and mistakes for the maps of the Poincaré ball."""

from conformance.protocol.case import Case
from conformance.suite.manifolds import map_case, map_cases
from conformance.suite.mistakes import mistakes_in
from refopt import PoincareBall

TEXTBOOK = (
    "(lambda x, y, v, c: v + 2 * ((c * dot(-x, v) - c * c * dot(y, v) * dot(x, x) + 2 * c * c * dot(y, x) * dot(x, v)) * y"
    " + (c * c * dot(x, v) * dot(y, y) - c * dot(y, v)) * -x) / np.maximum(1 - 2 * c * dot(x, y) + c * c * dot(x, x) * dot(y, y), 1e-15))"
    "(*(np.asarray(a, np.float32) for a in (x, y, v, c)))"
)

MISTAKES = [
    *mistakes_in(
        PoincareBall.gap,
        (
            "ball-curvature-ignored",
            "The conformal factor ignores the curvature c.",
            "self.c * ",
            "",
        ),
    ),
    *mistakes_in(
        PoincareBall.project,
        (
            "ball-margin-ignored",
            "Points may come as near the rim as they like.",
            "self.margin",
            "1e-12",
        ),
        (
            "ball-wide-margin",
            "Points are kept 4e-3 from the rim, whatever the margin.",
            "self.margin",
            "0.004",
        ),
    ),
    *mistakes_in(
        PoincareBall.riemannian_gradient,
        ("ball-gradient-scaled-once", "The gradient is divided by λ and not by λ².", " ** 2", ""),
    ),
    *mistakes_in(
        PoincareBall.transport,
        (
            "ball-no-gyration",
            "Transport rescales the vector but does not turn it.",
            "return turned",
            "return v",
        ),
        (
            "ball-textbook-transport",
            "The gyration is formed as in the textbook, which cancels near the rim in float32.",
            "return turned",
            f"return {TEXTBOOK}",
        ),
    ),
    *mistakes_in(
        PoincareBall.mobius_add,
        (
            "ball-addition-reversed",
            "Möbius addition has its operands exchanged.",
            "self.gap(x) * s + spread * x",
            "self.gap(y) * s + spread * y",
        ),
    ),
]

# The maps that get a case, and what each case catches.
MAPS = {
    "riemannian_gradient": "ball-gradient-scaled-once",
    "transport": "ball-no-gyration",
    "exp": "ball-addition-reversed",
    "log": "ball-addition-reversed",
    "distance": "ball-curvature-ignored",
}


def cases() -> list[Case]:
    return [
        *map_cases(PoincareBall(c=4), MAPS),
        map_case(PoincareBall(), "project", "ball-wide-margin", x=[[3.0, 4.0], [0.3, 0.4]]),
    ]
