"""Cases and mistakes for Riemannian Adam."""

from typing import Any

import refopt
from conformance.cases.adam import LOUD
from conformance.protocol.case import Case
from conformance.suite import at_scale, battery, in_practice
from conformance.suite.manifolds import MANIFOLDS, rough_on_each
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes, generator, ordinary, slug
from refopt.rules.riemannian import RiemannianRule

MISTAKES = mistakes_in(
    refopt.RiemannianAdam.step,
    (
        "riemannian-adam-no-transport",
        "The momentum is not transported to the new point.",
        "m = manifold.transport(x, y, m)",
        "m = m",
    ),
    (
        "riemannian-adam-moment-per-coordinate",
        "The second moment is kept per coordinate and not per point.",
        "np.sqrt(w / c2)",
        "np.sqrt((beta2 * state.exp_avg_sq + (1 - beta2) * r * r) / c2)",
    ),
    (
        "riemannian-adam-euclidean-norm",
        "The second moment uses the Euclidean norm and not the manifold's.",
        "manifold.squared_lengths(x, r)",
        "np.sum(r * r, tuple(range(-manifold.POINT_AXES, 0)), keepdims=True)",
    ),
    (
        "riemannian-adam-inner-sums-one-factor",
        "The inner product sums only one factor, so v can be negative.",
        "manifold.squared_lengths(x, r)",
        "manifold.inner(x, r, np.ones_like(r))",
    ),
    (
        "riemannian-adam-moment-per-row",
        "On Euclidean space each row shares one second moment. Each element has its own.",
        "manifold.squared_lengths(x, r)",
        "(manifold.inner(x, r, r) if manifold.POINT_AXES else np.sum(r * r, -1, keepdims=True))",
    ),
    (
        "riemannian-adam-raw-gradient",
        "The Euclidean gradient is used as it is.",
        "self.tangent_gradient(x, g)",
        "g + self.weight_decay * x",
    ),
    (
        "riemannian-adam-no-retraction",
        "The step is added to the point without a retraction.",
        "manifold.retract(x, u)",
        "x + u",
    ),
    (
        "riemannian-adam-exponential-map",
        "The step follows the exponential map where the retraction is specified.",
        "manifold.retract(x, u)",
        "manifold.exp(x, u)",
    ),
    (
        "riemannian-adam-eps-misplaced",
        "eps is added before v is bias-corrected where it should be after, or the reverse.",
        "if self.eps_hat",
        "if not self.eps_hat",
    ),
    (
        "riemannian-adam-corrected-momentum-transported",
        "The bias-corrected momentum is transported and stored.",
        "transport(x, y, m)",
        "transport(x, y, m / c1)",
    ),
    ("riemannian-adam-lr-decay-ignored", "lr_decay has no effect.", "(t - 1) * self.lr_decay", "0"),
    (
        "riemannian-adam-amsgrad-root-stored",
        "amsgrad stores √(v_max / c2) in place of v_max.",
        "max_exp_avg_sq=v_max",
        "max_exp_avg_sq=None if v_max is None else np.sqrt(v_max / c2)",
    ),
    (
        "riemannian-adam-stabilize-doubles-rotation",
        "Stabilization uses U − XUᵀX, which is no projection and doubles part of the momentum.",
        "y, m = manifold.stabilize(y, m)",
        "m = m - y @ m.mT @ y",
    ),
) + mistakes_in(
    RiemannianRule.tangent_gradient,
    (
        "riemannian-adam-decay-ignored",
        "Weight decay has no effect.",
        "self.weight_decay * decay",
        "0",
    ),
    (
        "riemannian-decay-of-coordinates",
        "On Lorentz and SPD, weight decay adds a multiple of x to the gradient where it should "
        "follow decay_gradient, or the reverse.",
        "if self.plain_decay",
        "if not self.plain_decay",
    ),
    (
        "riemannian-gradient-unbounded",
        "A huge gradient is not scaled down, so its square overflows float32.",
        "manifold.bounded_gradient(x, g)",
        "g",
    ),
)


def cases() -> list[Case]:
    r = Recipes(refopt.RiemannianAdam, LOUD)
    flat, sphere = r.on(refopt.Euclidean(), (3, 5)), r.on(refopt.Sphere(), (3, 5))
    ball, stiefel = r.on(refopt.PoincareBall(), (3, 5)), r.on(refopt.Stiefel(), (2, 5, 3))
    rim = 0.999 * refopt.Sphere().random((3, 5), generator("rim"))
    decays: dict[str, Any] = {"weight-decay": {}, "plain-decay": {"plain_decay": True}}
    return [
        *(
            case
            for manifold, shape in MANIFOLDS
            for case in battery.trajectories(
                r.on(manifold, shape), f"{slug(type(manifold).__name__)}/"
            )
        ),
        *battery.lifecycle(sphere),
        battery.many_equal_tensors(sphere, (5, 3), "sphere/"),
        sphere.case(
            "sphere/many-unequal-tensors",
            "later-tensors-skipped",
            shapes=[(rows, 3) for rows in range(1, 15)],
            steps=2,
            omitted=["state"],
        ),
        ball.case(
            "poincare-ball/long-points", "riemannian-adam-no-transport", shapes=[(3, 131)], steps=2
        ),
        *at_scale.rows(ball, "poincare-ball/", 5),
        *battery.late_steps(sphere, "sphere/"),
        *rough_on_each(r, amsgrad=True, weight_decay=1 / 8),
        in_practice.row_gradient(ball),
        flat.case("euclidean/elementwise", "riemannian-adam-moment-per-row", steps=3),
        sphere.case(
            "sphere/moments",
            "riemannian-adam-no-transport riemannian-adam-moment-per-coordinate riemannian-adam-inner-sums-one-factor riemannian-adam-corrected-momentum-transported",
            steps=3,
        ),
        sphere.case(
            "sphere/step",
            "riemannian-adam-raw-gradient riemannian-adam-no-retraction riemannian-adam-exponential-map riemannian-adam-eps-misplaced t-off-by-one",
        ),
        sphere.case("sphere/lr-decay", "riemannian-adam-lr-decay-ignored", steps=3, lr_decay=1 / 2),
        sphere.case(
            "sphere/amsgrad", "riemannian-adam-amsgrad-root-stored", steps=12, amsgrad=True
        ),
        ball.case(
            "poincare-ball/metric",
            "riemannian-adam-euclidean-norm riemannian-adam-no-transport",
            steps=3,
        ),
        ball.case(
            "poincare-ball/weight-decay",
            "riemannian-adam-decay-ignored gradient-overwritten",
            steps=3,
            weight_decay=1 / 2,
        ),
        ball.case(
            "poincare-ball/curvature",
            "ball-curvature-ignored",
            steps=3,
            manifold=refopt.PoincareBall(c=4),
        ),
        ball.case(
            "poincare-ball/near-rim", "ball-textbook-transport", x=rim, steps=2, rate=1, eps=2**-20
        ),
        ball.case(
            "poincare-ball/at-margin",
            "ball-margin-ignored",
            steps=4,
            rate=2,
            manifold=refopt.PoincareBall(margin=1 / 2),
        ),
        ball.case(
            "lorentz/at-max-radius",
            "lorentz-unbounded",
            steps=4,
            rate=1,
            manifold=refopt.Lorentz(max_radius=1.0),
        ),
        r.on(refopt.SPD(), (2, 3, 3)).case(
            "spd/weight-decay", "riemannian-decay-of-coordinates", steps=3, weight_decay=4
        ),
        *(
            r.on(refopt.Lorentz(), (3, 5)).case(
                f"lorentz/{name}",
                "riemannian-decay-of-coordinates",
                steps=3,
                weight_decay=4,
                **switch,
            )
            for name, switch in decays.items()
        ),
        *(
            r.on(manifold, shape).case(
                f"{slug(type(manifold).__name__)}/huge-gradient",
                "riemannian-gradient-unbounded",
                g=1e25 * ordinary(generator("huge"), shape),
                steps=2,
                needs=["huge-gradient"],
            )
            for manifold, shape in MANIFOLDS
        ),
        stiefel.case(
            "stiefel/stabilize", "riemannian-adam-stabilize-doubles-rotation", steps=4, stabilize=2
        ),
    ]
