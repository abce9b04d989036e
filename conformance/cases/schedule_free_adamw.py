"""Cases and mistakes for ScheduleFreeAdamW."""

import refopt
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = mistakes_in(
    refopt.ScheduleFreeAdamW.step,
    (
        "schedule-free-even-weights",
        "All points weigh the same in the average, even those of the warm-up.",
        "c = 1 / n",
        "c = 1 / t",
    ),
    (
        "schedule-free-present-rate",
        "A point's weight comes from the present rate, and not from the largest so far.",
        "np.maximum(state.lr_max, lr)",
        "np.asarray(lr)",
    ),
    (
        "schedule-free-warmup-from-zero",
        "The warm-up counts from 0. The first step has t = 1.",
        "t / self.warmup_steps",
        "(t - 1) / self.warmup_steps",
    ),
    (
        "schedule-free-decay-at-z",
        "Weight decay is taken at z, and not at y.",
        "self.weight_decay * y",
        "self.weight_decay * state.z",
    ),
    (
        "schedule-free-mixture-reversed",
        "beta1 is the share of z in y. It must be the share of the average.",
        "1 - beta1 * (1 - c)",
        "1 - (1 - beta1) * (1 - c)",
    ),
    ("schedule-free-r-ignored", "r has no effect.", "** self.r", "** 0"),
)


def cases() -> list[Case]:
    r = Recipes(refopt.ScheduleFreeAdamW, {"betas": (3 / 4, 7 / 8), "eps": 1 / 16})
    return [
        *battery.essential(r, {"weight_decay": 1 / 2, "weight_lr_power": 1 / 2}),
        r.case("mixture", "schedule-free-mixture-reversed", steps=3),
        r.case("falling-rate", "schedule-free-present-rate", shapes=[(3,)], steps=12),
        r.case(
            "warmup",
            "schedule-free-even-weights schedule-free-warmup-from-zero",
            steps=6,
            warmup_steps=4,
        ),
        r.case("later-points-weigh-more", "schedule-free-r-ignored", steps=4, r=3 / 2),
        r.case("weight-decay", "schedule-free-decay-at-z", steps=4, weight_decay=1 / 2),
    ]
