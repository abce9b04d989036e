"""Cases and mistakes for Prodigy."""

from typing import Any

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

LOUD = {"betas": (3 / 4, 7 / 8), "eps": 1 / 16, "d0": 1 / 2, "d_coef": 4.0}

MISTAKES = [
    *mistakes_in(
        refopt.Prodigy.step,
        (
            "prodigy-next-d-at-once",
            "The step uses the d that it has just estimated, which is for the next step.",
            "state.last_d",
            "state.d",
        ),
        (
            "prodigy-moments-unweighted",
            "The gradients in m and v are not weighed by d.",
            "d / state.first_d, self",
            "1.0, self",
        ),
    ),
    *mistakes_in(
        refopt.Prodigy.combine,
        (
            "prodigy-d-falls",
            "d follows its estimate down as well as up.",
            "np.maximum(d_max, ",
            "np.asarray(",
        ),
        (
            "prodigy-growth-unlimited",
            "growth_rate has no effect.",
            "self.growth_rate is None or",
            "True or",
        ),
    ),
    *mistakes_in(
        refopt.Prodigy._beta3,
        ("prodigy-beta3-is-beta2", "beta3 defaults to beta2, and not to its root.", " ** 0.5", ""),
    ),
    *mistakes_in(
        refopt.Prodigy._grad_sum,
        (
            "prodigy-safeguard-ignored",
            "safeguard_warmup has no effect.",
            "if self.safeguard_warmup",
            "if False",
        ),
    ),
]


def cases() -> list[Case]:
    # The first steps are about d0 long, so they show only on small parameters.
    r = Recipes(refopt.Prodigy, LOUD, default_rate=1.0, default_size=2.0**-14)
    # d grows only while the gradients agree.
    slope: dict[str, Any] = {
        "x": np.array([1, -1, 1 / 2]),
        "g": [1, -1 / 4, -2],
        "steps": 6,
        "d0": 1 / 64,
    }
    return [
        *battery.essential(r, {"weight_decay": 1 / 2}),
        r.case(
            "growth",
            "prodigy-next-d-at-once prodigy-moments-unweighted prodigy-beta3-is-beta2",
            **slope,
        ),
        r.case("d-stays", "prodigy-d-falls", shapes=[(3,), (2,)], steps=6, beta3=1 / 2),
        r.case("growth-rate", "prodigy-growth-unlimited", **slope, d_coef=16.0, growth_rate=9 / 8),
        r.case("safeguard", "prodigy-safeguard-ignored", **slope, safeguard_warmup=True),
        r.case(
            "coupled-decay",
            "decay-ignored decay-of-the-other-kind",
            **slope,
            weight_decay=1 / 2,
            decoupled_decay=False,
        ),
    ]
