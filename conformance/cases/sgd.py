"""Cases and mistakes for SGD."""

import refopt
from conformance.protocol.case import Case
from conformance.suite import at_scale, battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = mistakes_in(
    refopt.SGD.step,
    (
        "sgd-first-step-damped",
        "Dampening is applied at t = 1 too.",
        "t > 1 or self.damp_first_step",
        "True",
    ),
    ("sgd-dampening-ignored", "Dampening has no effect.", "(1 - self.dampening) * g", "g"),
    (
        "sgd-velocity-averaged",
        "The velocity is a moving average: g is scaled by 1 − momentum.",
        "b + dampened",
        "b + (1 - self.momentum) * dampened",
    ),
    (
        "sgd-rate-in-velocity",
        "The learning rate is kept inside the velocity.",
        "if self.lr_in_buffer:",
        "if True:",
    ),
    (
        "sgd-nesterov-ignored",
        "The Nesterov switch has no effect.",
        "if self.nesterov:",
        "if False:",
    ),
    (
        "sgd-nesterov-stale",
        "Nesterov's direction uses the velocity from before this step.",
        "g) + self.momentum * b",
        "g) + self.momentum * state.velocity",
    ),
)


def cases() -> list[Case]:
    r = Recipes(refopt.SGD, {"momentum": 3 / 4})
    return [
        *battery.standard(r, {"dampening": 1 / 2}, {"nesterov": True, "weight_decay": 1 / 2}),
        r.case("plain", "rate-ignored", defaults=True, steps=12),
        r.case("momentum", "sgd-velocity-averaged sgd-rate-in-velocity", steps=12),
        r.case(
            "dampening", "sgd-first-step-damped sgd-dampening-ignored", steps=3, dampening=1 / 2
        ),
        r.case("nesterov", "sgd-nesterov-ignored sgd-nesterov-stale", steps=3, nesterov=True),
        r.case(
            "weight-decay",
            "decay-ignored decay-of-the-other-kind gradient-overwritten",
            steps=3,
            weight_decay=1 / 2,
        ),
        at_scale.huge(r),
    ]
