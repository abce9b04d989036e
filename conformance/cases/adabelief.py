"""Cases and mistakes for AdaBelief."""

import refopt
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = mistakes_in(
    refopt.AdaBelief.step,
    ("adabelief-is-adam", "s averages g², as in Adam, and not (g − m)².", "g - m", "g"),
    (
        "adabelief-old-mean",
        "g is compared with m as it was before this step.",
        "g - m",
        "g - state.exp_avg",
    ),
    (
        "adabelief-corrected-mean",
        "g is compared with the bias-corrected m.",
        "g - m",
        "g - m / (1 - beta1 ** t)",
    ),
    (
        "adabelief-eps-not-stored",
        "eps is added under the root, but does not stay in s.",
        "exp_avg_var=s",
        "exp_avg_var=s - eps_root",
    ),
    ("adabelief-eps-only-outside", "eps is not added to s.", " + eps_root", ""),
)


def cases() -> list[Case]:
    r = Recipes(refopt.AdaBelief, {"betas": (3 / 4, 7 / 8), "eps": 1 / 16})
    return [
        *battery.essential(r, {"weight_decay": 1 / 2, "decoupled_decay": False}),
        r.case(
            "surprise", "adabelief-is-adam adabelief-old-mean adabelief-corrected-mean", steps=3
        ),
        r.case("eps", "adabelief-eps-not-stored adabelief-eps-only-outside", steps=3),
        r.case("eps-root", "adabelief-eps-only-outside", steps=2, eps_root=1 / 4),
        r.case(
            "weight-decay", "decay-ignored decay-of-the-other-kind", steps=3, weight_decay=1 / 2
        ),
    ]
