"""Cases and mistakes for Lion."""

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = mistakes_in(
    refopt.Lion.step,
    ("lion-betas-swapped", "beta1 and beta2 are exchanged.", "self.betas", "self.betas[::-1]"),
    (
        "lion-sign-of-momentum",
        "The direction is the sign of the stored average.",
        "beta1 * m + (1 - beta1) * g",
        "beta2 * m + (1 - beta2) * g",
    ),
    ("lion-sign-of-zero", "The sign of zero is taken as 1.", "np.sign(", "np.copysign(1, "),
)


def cases() -> list[Case]:
    r = Recipes(refopt.Lion, {"betas": (1 / 2, 7 / 8)})
    return [
        *battery.standard(r, {"weight_decay": 1 / 2}),
        r.case("direction", "lion-betas-swapped lion-sign-of-momentum", steps=6),
        r.case("zero-gradient", "lion-sign-of-zero", x=np.ones(3), g=[0, 1, -1]),
        r.case(
            "weight-decay",
            "decay-ignored decay-of-the-other-kind decay-without-rate",
            steps=3,
            weight_decay=1 / 2,
        ),
    ]
