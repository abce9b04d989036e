"""Cases and mistakes for LARS."""

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.suite.essential import essential
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

LOUD = {"momentum": 3 / 4, "trust_coefficient": 1 / 2}

MISTAKES = mistakes_in(
    refopt.LARS.step,
    (
        "lars-norms-confused",
        "The divisor is ‖g + weight_decay · x‖ where it should be the sum of the two norms, or the reverse.",
        "if self.norm_after_decay",
        "if not self.norm_after_decay",
    ),
    (
        "lars-decay-unscaled",
        "The weight decay is added after the trust ratio has been applied.",
        "inside * trust * d",
        "inside * (trust * g + self.weight_decay * x)",
    ),
    (
        "lars-rate-misplaced",
        "The rate is outside the velocity where it should be inside, or the reverse.",
        "if self.lr_in_buffer",
        "if not self.lr_in_buffer",
    ),
    (
        "lars-norm-of-rows",
        "‖x‖ is that of each row, and not of the whole tensor.",
        "push = inside * trust * d",
        "push = inside * trust * d * ((x * x).sum(-1, keepdims=True) ** 0.5 / size if x.ndim and size else 1)",
    ),
    (
        "lars-zeros-stay",
        "A tensor of zeros has the trust ratio 0, and so never moves.",
        "inside * trust * d",
        "inside * trust * d * (size > 0)",
    ),
)


def cases() -> list[Case]:
    r = Recipes(refopt.LARS, LOUD, default_rate=16.0)
    return [
        *essential(r, {"weight_decay": 1 / 2, "nesterov": True}, {"eps": 1 / 2}),
        r.case(
            "weight-decay",
            "lars-norms-confused lars-decay-unscaled lars-norm-of-rows",
            steps=3,
            weight_decay=1 / 2,
        ),
        r.case("changing-rate", "lars-rate-misplaced", shapes=[(3,)], steps=12, omitted=["state"]),
        r.case(
            "rate-outside-velocity",
            "lars-rate-misplaced",
            shapes=[(3,)],
            steps=12,
            lr_in_buffer=False,
        ),
        r.case("zero-weights", "lars-zeros-stay", x=np.zeros(3), steps=2),
    ]
