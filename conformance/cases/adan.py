"""Cases and mistakes for Adan."""

import refopt
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = mistakes_in(
    refopt.Adan.step,
    (
        "adan-first-change-is-gradient",
        "The first step takes its gradient as a change from 0. It has no change.",
        "if t > 1",
        "if True",
    ),
    (
        "adan-weight-complemented",
        "The differences are weighed by 1 − beta2 where it should be beta2, or the reverse.",
        "if self.complement_weight",
        "if not self.complement_weight",
    ),
    (
        "adan-plain-square",
        "n averages g², without the change of the gradient.",
        "g + weight * change",
        "g",
    ),
    (
        "adan-change-uncorrected",
        "The average of the differences is not bias-corrected.",
        "v / (1 - beta2 ** t)",
        "v",
    ),
    (
        "adan-decay-confused",
        "Weight decay shrinks x before the step where it should divide it after, or the reverse.",
        "if self.proximal_decay",
        "if not self.proximal_decay",
    ),
)


def cases() -> list[Case]:
    r = Recipes(refopt.Adan, {"betas": (1 / 2, 3 / 4, 7 / 8), "eps": 1 / 16})
    return [
        *battery.essential(r, {"weight_decay": 1 / 2, "proximal_decay": False}),
        r.case("first-change", "adan-first-change-is-gradient", steps=2),
        r.case(
            "changes", "adan-weight-complemented adan-plain-square adan-change-uncorrected", steps=3
        ),
        r.case("weight-decay", "adan-decay-confused", steps=3, weight_decay=1 / 2),
    ]
