"""Cases and mistakes for Adamax."""

import refopt
from conformance.cases.adam import LOUD
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = mistakes_in(
    refopt.Adamax.step,
    ("adamax-uncorrected", "There is no bias correction.", "if self.bias_correction", "if False"),
    (
        "adamax-eps-misplaced",
        "eps is outside the maximum where it should be inside, or the reverse.",
        "if self.eps_outside_max",
        "if not self.eps_outside_max",
    ),
    (
        "adamax-maximum-never-decays",
        "The maximum is not multiplied by beta2.",
        "beta2 * state.exp_inf",
        "state.exp_inf",
    ),
    ("adamax-sign-kept", "The maximum is taken of g and not of |g|.", "np.abs(g)", "g"),
)


def cases() -> list[Case]:
    r = Recipes(refopt.Adamax, LOUD)
    return [
        *battery.standard(r, {"weight_decay": 1 / 2}),
        r.case(
            "maximum",
            "adamax-uncorrected adamax-eps-misplaced adamax-maximum-never-decays adamax-sign-kept",
            steps=6,
        ),
        r.case(
            "weight-decay", "decay-ignored decay-of-the-other-kind", steps=3, weight_decay=1 / 2
        ),
    ]
