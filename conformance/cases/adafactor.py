"""Cases and mistakes for Adafactor."""

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = [
    *mistakes_in(
        refopt.Adafactor.step,
        (
            "adafactor-update-not-clipped",
            "The update is not clipped by its root mean square.",
            "np.maximum(1, rms(u) / self.clip_threshold)",
            "1",
        ),
        (
            "adafactor-update-always-scaled",
            "The update is scaled to the threshold even when it is below it.",
            "np.maximum(1, rms(u) / self.clip_threshold)",
            "(rms(u) / self.clip_threshold)",
        ),
        (
            "adafactor-step-not-relative",
            "The step is not multiplied by the parameter's size.",
            "if self.scale_parameter:",
            "if False:",
        ),
        (
            "adafactor-size-not-floored",
            "The parameter's size has no floor, so a zero parameter never moves.",
            "np.maximum(eps2, size)",
            "size",
        ),
        (
            "adafactor-decay-scale",
            "Weight decay is multiplied by the relative step, not by the learning rate.",
            "[self.decay_scale]",
            "['alpha']",
        ),
        ("adafactor-momentum-ignored", "beta_1 has no effect on the step.", "d = m =", "m ="),
    ),
    *mistakes_in(
        refopt.Adafactor.second_moment,
        (
            "adafactor-rows-not-normalized",
            "The product of row and column means is not divided by their mean.",
            "np.maximum(np.mean(r, axis=axes[0], keepdims=True), floor)",
            "1",
        ),
    ),
    *mistakes_in(
        refopt.Adafactor.rate,
        (
            "adafactor-rate-not-capped",
            "The rate is not capped at 1 / √t.",
            "min(cap, 1 / math.sqrt(t))",
            "cap",
        ),
        (
            "adafactor-warmup-ignored",
            "warmup_init has no effect.",
            "if self.warmup_init",
            "if False",
        ),
    ),
    *mistakes_in(
        refopt.Adafactor.factored_axes,
        (
            "adafactor-wrong-axes",
            "The last two axes are factored where the largest two should be.",
            "self.min_dim_to_factor is None",
            "True",
        ),
    ),
]


def cases() -> list[Case]:
    r = Recipes(refopt.Adafactor, {"decay_rate": -1 / 2})
    return [
        *battery.standard(
            r,
            {"weight_decay": 1 / 2},
            {"beta_1": 3 / 4, "scale_parameter": False, "eps": (2**-23, 1 / 4)},
        ),
        r.case(
            "factors",
            "adafactor-rows-not-normalized adafactor-step-not-relative adafactor-update-always-scaled",
            steps=3,
        ),
        r.case(
            "clipped",
            "adafactor-update-not-clipped",
            g=np.eye(3, 5) * [1, 8, 64, 0, 0] + 1 / 8,
            steps=2,
            clip_threshold=2.0,
        ),
        r.case("zero-parameter", "adafactor-size-not-floored", x=np.zeros((3, 5))),
        r.case("capped-rate", "adafactor-rate-not-capped", steps=6, rate=1),
        r.case("weight-decay", "adafactor-decay-scale", steps=3, weight_decay=1 / 2),
        r.case("momentum", "adafactor-momentum-ignored", steps=3, beta_1=3 / 4),
        r.case("warmup", "adafactor-warmup-ignored", t=10_000, rate=1 / 256, warmup_init=True),
        r.case(
            "largest-axes",
            "adafactor-wrong-axes",
            shapes=[(4, 2, 3)],
            steps=2,
            min_dim_to_factor=3,
            omitted=["state"],
        ),
    ]
