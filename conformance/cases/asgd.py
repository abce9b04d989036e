"""Cases and mistakes for ASGD."""

import refopt
from conformance.protocol.case import Case
from conformance.suite.essential import essential
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

LOUD = {"lambd": 1 / 4, "alpha": 1 / 2, "t0": 1.0}

MISTAKES = mistakes_in(
    refopt.ASGD.step,
    (
        "asgd-shrinking-ignored",
        "lambd lowers the rate, but does not shrink the parameter.",
        "(1 - self.lambd * eta) * x",
        "x",
    ),
    (
        "asgd-rate-constant",
        "The step uses the learning rate, where it should use eta.",
        "- eta * g",
        "- lr * g",
    ),
    (
        "asgd-eta-compounds",
        "eta is computed from the previous eta, where it should be from the learning rate.",
        "lr / (1 + self.lambd * lr * t)",
        "eta / (1 + self.lambd * eta * t)",
    ),
    (
        "asgd-mean-starts-early",
        "The mean uses the new mu, and so starts one step early.",
        "state.mu * (x - state.ax)",
        "(x - state.ax) / np.maximum(1, t - self.t0)",
    ),
    ("asgd-t0-ignored", "The mean starts with the run, and not after step t0.", "t - self.t0", "t"),
)


def cases() -> list[Case]:
    r = Recipes(refopt.ASGD, LOUD)
    return [
        *essential(r, {"weight_decay": 1 / 2}),
        r.case(
            "falling-rate", "asgd-shrinking-ignored asgd-rate-constant asgd-eta-compounds", steps=4
        ),
        r.case("mean", "asgd-mean-starts-early asgd-t0-ignored", steps=6, t0=2.0),
    ]
