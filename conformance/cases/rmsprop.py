"""Cases and mistakes for RMSprop."""

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = mistakes_in(
    refopt.RMSprop.step,
    (
        "rmsprop-eps-misplaced",
        "eps is under the root where it should be outside, or the reverse.",
        "if self.eps_inside_root",
        "if not self.eps_inside_root",
    ),
    (
        "rmsprop-alpha-reversed",
        "alpha weighs the new square instead of the average.",
        "s = alpha * s + (1 - alpha) * g * g",
        "s = (1 - alpha) * s + alpha * g * g",
    ),
    (
        "rmsprop-stale-average",
        "The step divides by the average from before this gradient.",
        "w = s\n",
        "w = state.square_avg\n",
    ),
    ("rmsprop-not-centered", "The squared mean is not subtracted.", "s - a * a", "s"),
    (
        "rmsprop-mean-not-squared",
        "The mean is subtracted without being squared.",
        "s - a * a",
        "s - a",
    ),
    (
        "rmsprop-variance-not-floored",
        "s − a² is not floored at zero, so rounding can make it negative and the step NaN.",
        "np.maximum(s - a * a, 0)",
        "s - a * a",
    ),
    (
        "rmsprop-rate-in-velocity",
        "The learning rate is kept inside the velocity.",
        "if self.lr_in_buffer:",
        "if True:",
    ),
    (
        "rmsprop-momentum-of-gradient",
        "Momentum sums the raw gradient and not the scaled one.",
        "self.momentum * b + d",
        "self.momentum * b + g",
    ),
    (
        "rmsprop-eps-floor-confused",
        "eps is a floor where it should be added, or the reverse.",
        "if self.eps_as_floor",
        "if not self.eps_as_floor",
    ),
    (
        "rmsprop-correction-confused",
        "The averages are bias-corrected where they should not be, or the reverse.",
        "if self.bias_correction",
        "if not self.bias_correction",
    ),
    ("rmsprop-mean-uncorrected", "Only the mean square is bias-corrected.", "a / c", "a"),
)
MISTAKES += mistakes_in(
    refopt.RMSprop.init,
    (
        "rmsprop-start-ignored",
        "The mean square starts at zero whatever initial_accumulator_value is.",
        "self.initial_accumulator_value",
        "0",
    ),
)


def cases() -> list[Case]:
    r = Recipes(refopt.RMSprop, {"alpha": 3 / 4, "eps": 1 / 16})
    # Where a constant gradient leads in float32: the mean has overtaken the mean square.
    overtaken = r.case(
        "negative-variance",
        "rmsprop-variance-not-floored",
        centered=True,
        t=200,
        x=np.zeros(3),
        g=np.ones(3),
    )
    overtaken.request["state"]["w"] |= {
        "square_avg": np.full(3, 1 - 2**-10, "f"),
        "grad_avg": np.ones(3, "f"),
    }
    return [
        *battery.standard(r, {"centered": True, "momentum": 1 / 2}, {"weight_decay": 1 / 2}),
        overtaken,
        r.case(
            "average", "rmsprop-eps-misplaced rmsprop-alpha-reversed rmsprop-stale-average", steps=3
        ),
        r.case("eps-as-floor", "rmsprop-eps-floor-confused", steps=3, eps=3 / 8, eps_as_floor=True),
        r.case(
            "eps-as-floor-inside-root",
            "rmsprop-eps-floor-confused",
            steps=3,
            eps=1 / 8,
            eps_as_floor=True,
            eps_inside_root=True,
        ),
        r.case("bias-correction", "rmsprop-correction-confused", steps=3, bias_correction=True),
        r.case(
            "bias-correction-centered",
            "rmsprop-mean-uncorrected",
            t=4,
            bias_correction=True,
            centered=True,
        ),
        r.case("initial-average", "rmsprop-start-ignored", steps=2, initial_accumulator_value=1.0),
        r.case("centered", "rmsprop-not-centered rmsprop-mean-not-squared", steps=3, centered=True),
        r.case(
            "momentum",
            "rmsprop-rate-in-velocity rmsprop-momentum-of-gradient",
            steps=12,
            momentum=1 / 2,
        ),
        r.case(
            "weight-decay", "decay-ignored decay-of-the-other-kind", steps=3, weight_decay=1 / 2
        ),
        r.case(
            "everything",
            "rmsprop-not-centered",
            t=10,
            centered=True,
            momentum=1 / 2,
            weight_decay=1 / 2,
        ),
    ]
