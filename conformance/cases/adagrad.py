"""Cases and mistakes for Adagrad."""

import refopt
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = [
    *mistakes_in(
        refopt.Adagrad.step,
        (
            "adagrad-eps-misplaced",
            "eps is under the root where it should be outside, or the reverse.",
            "if self.eps_inside_root",
            "if not self.eps_inside_root",
        ),
        (
            "adagrad-lr-decay-early",
            "lr_decay is multiplied by t and not by t − 1.",
            "(t - 1) * self.lr_decay",
            "t * self.lr_decay",
        ),
        (
            "adagrad-no-root",
            "The step divides by the sum and not by its root.",
            "np.sqrt(s) + eps",
            "s + eps",
        ),
    ),
    *mistakes_in(
        refopt.Adagrad.init,
        (
            "adagrad-start-ignored",
            "The sum starts at zero whatever initial_accumulator_value is.",
            "self.initial_accumulator_value",
            "0",
        ),
    ),
]


def cases() -> list[Case]:
    r = Recipes(refopt.Adagrad, {"eps": 1 / 16})
    return [
        *battery.standard(
            r, {"lr_decay": 1 / 2, "initial_accumulator_value": 1 / 2, "weight_decay": 1 / 2}
        ),
        r.case("sum", "adagrad-eps-misplaced adagrad-no-root", steps=3),
        r.case("lr-decay", "adagrad-lr-decay-early", steps=3, lr_decay=1 / 2),
        r.case("initial-sum", "adagrad-start-ignored", steps=2, initial_accumulator_value=1 / 2),
        r.case(
            "weight-decay", "decay-ignored decay-of-the-other-kind", steps=3, weight_decay=1 / 2
        ),
    ]
