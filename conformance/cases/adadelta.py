"""Cases and mistakes for AdaDelta."""

import refopt
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = mistakes_in(
    refopt.AdaDelta.step,
    (
        "adadelta-eps-outside-root",
        "eps is outside the root in the divisor.",
        "/ np.sqrt(v + eps)",
        "/ (np.sqrt(v) + eps)",
    ),
    (
        "adadelta-rate-in-average",
        "The average of the steps includes the learning rate.",
        "* d * d",
        "* (lr * d) ** 2",
    ),
)


def cases() -> list[Case]:
    r = Recipes(refopt.AdaDelta, {"rho": 3 / 4, "eps": 1 / 16})
    return [
        *battery.standard(r, {"weight_decay": 1 / 2}),
        r.case("averages", "adadelta-eps-outside-root adadelta-rate-in-average", steps=3),
        r.case(
            "weight-decay", "decay-ignored decay-of-the-other-kind", steps=3, weight_decay=1 / 2
        ),
    ]
