"""Cases and mistakes for AdamW."""

import refopt
from conformance.cases.adam import LOUD
from conformance.protocol.case import Case
from conformance.suite import at_scale, battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = mistakes_in(
    refopt.Adam.step,
    (
        "adamw-decay-after-update",
        "Weight decay shrinks the parameter after the update, not before.",
        "x = x - lr * m_hat",
        "x = x - (1 - lr * self.weight_decay * self.decoupled_decay) * lr * m_hat",
    ),
)


def cases() -> list[Case]:
    r = Recipes(refopt.AdamW, LOUD | {"weight_decay": 1 / 2})
    return [
        *battery.standard(r, {"amsgrad": True}, {"lr_decay": 1 / 2}),
        r.case(
            "weight-decay",
            "adamw-decay-after-update decay-ignored decay-of-the-other-kind decay-without-rate",
            steps=2,
        ),
        r.case("amsgrad", "adam-amsgrad-ignored", steps=12, amsgrad=True),
        at_scale.huge(r),
    ]
