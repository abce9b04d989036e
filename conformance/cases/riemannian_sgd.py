"""Cases and mistakes for Riemannian SGD."""

import refopt
from conformance.protocol.case import Case
from conformance.suite import at_scale, battery, in_practice
from conformance.suite.manifolds import MANIFOLDS, rough_on_each
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes, slug

MISTAKES = mistakes_in(
    refopt.RiemannianSGD.step,
    (
        "rsgd-first-gradient-doubled",
        "The velocity starts as the raw gradient, so the first gradient counts twice.",
        "self.momentum * b + ((1 - self.dampening) * r if t > 1 else r)",
        "self.momentum * (b if t > 1 else g) + (1 - self.dampening) * r",
    ),
    (
        "rsgd-no-transport",
        "The velocity is not transported to the new point.",
        "manifold.transport(x, y, b)",
        "b",
    ),
    ("rsgd-first-step-damped", "Dampening is applied at t = 1 too.", "if t > 1", "if True"),
    ("rsgd-nesterov-ignored", "The Nesterov switch has no effect.", "if self.nesterov", "if False"),
)


def cases() -> list[Case]:
    r = Recipes(refopt.RiemannianSGD, {"momentum": 3 / 4})
    gentle = Recipes(refopt.RiemannianSGD, r.exaggerated | {"learning_rate": 1 / 128})
    sphere = r.on(refopt.Sphere(), (3, 5))
    return [
        *(
            r.on(m, shape).case(
                f"{slug(type(m).__name__)}/step-10", "state-dropped", t=10, rate=1 / 32
            )
            for m, shape in MANIFOLDS
            if m != refopt.Sphere()
        ),
        *battery.trajectories(sphere, "sphere/"),
        *battery.lifecycle(sphere),
        *rough_on_each(gentle, nesterov=True, weight_decay=1 / 8),
        *at_scale.rows(sphere, "sphere/", 5),
        in_practice.row_gradient(sphere),
        sphere.case("sphere/momentum", "rsgd-first-gradient-doubled rsgd-no-transport", steps=2),
        sphere.case("sphere/dampening", "rsgd-first-step-damped", steps=2, dampening=1 / 2),
        sphere.case("sphere/nesterov", "rsgd-nesterov-ignored", t=10, nesterov=True),
    ]
