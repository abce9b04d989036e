"""Cases and mistakes for the maps of each manifold."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes, call, generator, manifold_needs, ordinary, slug
from refopt import SPD, Lorentz, PoincareBall, Sphere, Stiefel
from refopt.arrays import Shape
from refopt.manifolds import spd

MANIFOLDS: list[tuple[refopt.Manifold, Shape]] = [
    (Sphere(), (3, 5)),
    (PoincareBall(), (3, 5)),
    (Lorentz(), (3, 5)),
    (Stiefel(), (2, 5, 3)),
    (SPD(), (2, 3, 3)),
]

# With settings that are not the defaults: one point, and a batch of two axes.
CURVED: list[tuple[refopt.Manifold, list[Shape]]] = [
    (Sphere(), [(3,), (3,), (2, 2, 4)]),
    (PoincareBall(c=1 / 4), [(3,), (2, 2, 4)]),
    (Lorentz(k=4), [(3,), (2, 2, 4)]),
    (Stiefel(), [(3, 3), (2, 2, 4, 2)]),
    (SPD(), [(2, 2), (2, 2, 3, 3)]),
]


def rough_on_each(recipes: Recipes, **options: Any) -> Iterator[Case]:
    """A Riemannian rule with these options, in a rough run on every manifold."""
    for manifold, shapes in CURVED:
        yield from battery.noisy_runs(
            recipes.on(manifold, shapes[0]),
            shapes,
            options,
            prefix=f"{slug(type(manifold).__name__)}/",
        )


TEXTBOOK = (
    "(lambda x, y, v, c: v + 2 * ((c * dot(-x, v) - c * c * dot(y, v) * dot(x, x) + 2 * c * c * dot(y, x) * dot(x, v)) * y"
    " + (c * c * dot(x, v) * dot(y, y) - c * dot(y, v)) * -x) / np.maximum(1 - 2 * c * dot(x, y) + c * c * dot(x, x) * dot(y, y), 1e-15))"
    "(*(np.asarray(a, np.float32) for a in (x, y, v, c)))"
)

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
    ),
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
        PoincareBall.add,
        (
            "ball-addition-reversed",
            "Möbius addition has its operands exchanged.",
            "self.gap(x) * s + spread * x",
            "self.gap(y) * s + spread * y",
        ),
    ),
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

# For each manifold, the maps that get a case, and what each case catches.
MAPS = {
    Sphere(): {
        "project": "sphere-norm-of-batch",
        "project_tangent": "sphere-no-projection",
        "exp": "sphere-exp-is-retraction",
        "log": "sphere-chord-distance",
        "distance": "sphere-chord-distance",
    },
    PoincareBall(c=4): {
        "riemannian_gradient": "ball-gradient-scaled-once",
        "transport": "ball-no-gyration",
        "exp": "ball-addition-reversed",
        "log": "ball-addition-reversed",
        "distance": "ball-curvature-ignored",
    },
    Lorentz(k=4): {
        "riemannian_gradient": "lorentz-time-not-negated",
        "transport": "lorentz-transport-by-projection",
    }
    | dict.fromkeys(["project", "exp", "log", "distance"], "lorentz-curvature-ignored"),
    Stiefel(): {
        "project": "stiefel-projection-by-qr",
        "project_tangent": "stiefel-grassmann-projection stiefel-canonical-projection",
        "retract": "stiefel-other-retraction stiefel-cayley-too-fast",
        "exp": "stiefel-exp-unrotated",
        "log": "stiefel-exp-unrotated",
    },
    SPD(): {
        "riemannian_gradient": "spd-euclidean-gradient",
        "retract": "spd-first-order-retraction",
        "transport": "spd-no-transport",
    }
    | dict.fromkeys(["exp", "log", "distance"], "spd-whitened-by-inverse"),
}


def _case(
    manifold: refopt.Manifold,
    name: str,
    catches: str,
    suffix: str = "",
    dtype: str = "float32",
    needs: tuple[str, ...] = (),
    **chosen: Any,
) -> Case:
    subject = type(manifold).__name__
    id = f"{slug(subject)}/{name.replace('_', '-')}{suffix}"
    rng, shape = generator(id), next(s for m, s in MANIFOLDS if type(m) is type(manifold))
    x = manifold.random(shape, rng)
    g, u, v = (ordinary(rng, shape) for _ in range(3))
    u, v = manifold.project_tangent(x, u / 6), manifold.project_tangent(x, v)
    values = {"x": x, "y": manifold.exp(x, u), "g": g, "u": u, "v": v}
    values |= {"project": {"x": x + g / 8}, "project_tangent": {"u": g}}.get(name, {}) | chosen
    arguments = {key: values[key] for key in inspect.signature(getattr(manifold, name)).parameters}
    wanted = [name, *needs, *manifold_needs(manifold)]
    return call(
        id, subject, catches, f"manifold.{name}", arguments, {"manifold": manifold}, wanted, dtype
    )


def cases() -> list[Case]:
    def on_ray(radius: float) -> list[list[float]]:
        return [[np.cosh(radius), 0.6 * np.sinh(radius), 0.8 * np.sinh(radius)]]

    frame, push = np.eye(3, 2), np.array([[0, 8], [-8, 0], [12, 4.0]])
    return [
        *(
            _case(manifold, name, catches, suffix, dtype)
            for manifold, maps in MAPS.items()
            for name, catches in maps.items()
            for suffix, dtype in (("", "float32"), ("-float64", "float64"))
        ),
        _case(
            Sphere(),
            "distance",
            "sphere-distance-by-arccos",
            "-nearby",
            x=[[1.0, 0]],
            y=[[np.cos(1e-3), np.sin(1e-3)]],
        ),
        _case(PoincareBall(), "project", "ball-wide-margin", x=[[3.0, 4.0], [0.3, 0.4]]),
        _case(
            Lorentz(), "distance", "lorentz-product-cancels", "-far-out", x=on_ray(8), y=on_ray(8.1)
        ),
        _case(
            Lorentz(), "project", "lorentz-unbounded", "-too-far", needs=("bounds",), x=on_ray(14)
        ),
        _case(
            Stiefel(retraction="qr"), "retract", "stiefel-qr-signs stiefel-other-retraction", "-qr"
        ),
        _case(Stiefel(), "retract", "stiefel-step-not-shortened", "-long-step", x=frame, u=push),
        _case(SPD(max_condition=16), "project", "spd-unbounded", x=np.diag([1.0, -2.0, 0.0])),
    ]
