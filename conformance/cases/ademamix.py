"""Cases and mistakes for AdEMAMix."""

import refopt
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = mistakes_in(
    refopt.AdEMAMix.step,
    (
        "ademamix-slow-corrected",
        "The slow average is bias-corrected. It must start small.",
        "alpha * m_slow",
        "alpha * m_slow / (1 - beta3 ** t)",
    ),
    (
        "ademamix-sum-corrected",
        "The sum of both averages is divided by 1 − beta1^t, where only m should be.",
        "alpha * m_slow",
        "alpha * m_slow / (1 - beta1 ** t)",
    ),
    (
        "ademamix-betas-swapped",
        "beta2 and beta3 are exchanged.",
        "beta1, beta2, beta3 =",
        "beta1, beta3, beta2 =",
    ),
    (
        "ademamix-warmup-from-zero",
        "The warm-up of alpha counts from 0. The first step has t = 1.",
        "alpha * t /",
        "alpha * (t - 1) /",
    ),
    (
        "ademamix-beta3-linear",
        "beta3 itself rises in a straight line, where its half-life should.",
        "decay_between(beta1, beta3, t / self.beta3_warmup)",
        "beta1 + (beta3 - beta1) * t / self.beta3_warmup",
    ),
)


def cases() -> list[Case]:
    r = Recipes(refopt.AdEMAMix, {"betas": (1 / 2, 3 / 4, 7 / 8), "alpha": 2.0, "eps": 1 / 16})
    return [
        *battery.essential(r, {"weight_decay": 1 / 2}),
        r.case(
            "slow-average",
            "ademamix-slow-corrected ademamix-sum-corrected ademamix-betas-swapped",
            steps=3,
        ),
        r.case("alpha-warmup", "ademamix-warmup-from-zero", steps=5, alpha_warmup=4),
        r.case("beta3-warmup", "ademamix-beta3-linear", steps=5, beta3_warmup=4),
        r.case(
            "beta3-warmup-step-2000",
            "ademamix-beta3-linear",
            defaults=True,
            t=2000,
            beta3_warmup=10_000,
        ),
        r.case(
            "weight-decay", "decay-ignored decay-of-the-other-kind", steps=3, weight_decay=1 / 2
        ),
    ]
