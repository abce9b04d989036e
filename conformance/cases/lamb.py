"""Cases and mistakes for LAMB."""

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.suite.essential import essential
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

LOUD = {"betas": (3 / 4, 7 / 8), "eps": 1 / 16}

MISTAKES = mistakes_in(
    refopt.LAMB.step,
    (
        "lamb-uncorrected",
        "There is no bias correction.",
        "(m / (1 - beta1 ** t), v / (1 - beta2 ** t))",
        "(m, v)",
    ),
    (
        "lamb-decay-outside-norm",
        "‖u‖ is measured before the weight decay is added to u.",
        "tensor_norm(u)",
        "tensor_norm(m_hat / floored(np.sqrt(v_hat) + self.eps))",
    ),
    (
        "lamb-gradient-norm",
        "The trust ratio divides by ‖g‖, where it should by ‖u‖.",
        "tensor_norm(u)",
        "tensor_norm(g)",
    ),
    (
        "lamb-norm-capped",
        "‖x‖ is capped at 10.",
        "tensor_norm(x)",
        "np.minimum(tensor_norm(x), 10)",
    ),
    (
        "lamb-zeros-stay",
        "A tensor of zeros has the trust ratio 0, and so never moves.",
        "lr * trust * u",
        "lr * trust * u * np.any(x != 0)",
    ),
)


def cases() -> list[Case]:
    r = Recipes(refopt.LAMB, LOUD)
    return [
        *essential(r, {"weight_decay": 1 / 2}, {"weight_decay": 1 / 2, "decoupled_decay": True}),
        r.case(
            "weight-decay",
            "lamb-uncorrected lamb-decay-outside-norm lamb-gradient-norm",
            steps=3,
            weight_decay=1 / 2,
        ),
        r.case("large-weights", "lamb-norm-capped", x=[30, -40, 5], steps=2),
        r.case("zero-weights", "lamb-zeros-stay", x=np.zeros(3), steps=2),
    ]
