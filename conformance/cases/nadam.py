"""Cases and mistakes for NAdam."""

import refopt
from conformance.protocol.case import Case
from conformance.suite.essential import essential
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

LOUD = {"betas": (3 / 4, 7 / 8), "eps": 1 / 16}

MISTAKES = mistakes_in(
    refopt.NAdam.step,
    (
        "nadam-no-lookahead",
        "The average is weighted with mu(t), where it should be mu(t + 1).",
        "self._mu(t + 1)",
        "self._mu(t)",
    ),
    (
        "nadam-product-forgotten",
        "The product of the mu is not carried from step to step.",
        "state.mu_product * mu",
        "state.mu_product ** 0 * mu",
    ),
    (
        "nadam-power-for-product",
        "Bias correction uses beta1^t, where it should use the product of the mu.",
        "if product is None else product",
        "",
    ),
    (
        "nadam-average-with-mu",
        "m is averaged with mu(t), where it should be with beta1.",
        "beta1 * state.exp_avg + (1 - beta1) * g",
        "mu * state.exp_avg + (1 - mu) * g",
    ),
    (
        "nadam-one-correction",
        "Both terms of m_hat are divided by 1 − p, but that of m needs 1 − p · mu(t + 1).",
        "(1 - p * mu_next)",
        "(1 - p)",
    ),
)


def cases() -> list[Case]:
    r = Recipes(refopt.NAdam, LOUD)
    return [
        *essential(r, {"weight_decay": 1 / 2}, {"weight_decay": 1 / 2, "decoupled_decay": True}),
        r.case(
            "momentum-decay",
            "nadam-no-lookahead nadam-average-with-mu",
            steps=4,
            momentum_decay=4.0,
        ),
        r.case(
            "product",
            "nadam-product-forgotten nadam-power-for-product nadam-one-correction",
            steps=3,
        ),
    ]
