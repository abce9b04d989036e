"""Cases and mistakes for Adam."""

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.suite import at_scale, battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

LOUD = {"betas": (3 / 4, 7 / 8), "eps": 1 / 16}

MISTAKES = mistakes_in(
    refopt.Adam.step,
    (
        "adam-eps-under-root",
        "eps is under the square root.",
        "guard(np.sqrt(v_hat), eps)",
        "np.sqrt(guard(v_hat, eps))",
    ),
    (
        "adam-eps-floor-confused",
        "eps is a floor under the root where it should be added, or the reverse.",
        "if self.eps_as_floor",
        "if not self.eps_as_floor",
    ),
    (
        "adam-eps-misplaced",
        "eps is added before v is bias-corrected where it should be after, or the reverse.",
        "if self.eps_hat",
        "if not self.eps_hat",
    ),
    ("adam-uncorrected", "There is no bias correction.", "if self.bias_correction", "if False"),
    ("adam-m-uncorrected", "Only the second moment is bias-corrected.", "m / c1", "m"),
    ("adam-v-uncorrected", "Only the first moment is bias-corrected.", "1 - beta2 ** t", "1.0"),
    (
        "adam-correction-outside-root",
        "√v is divided by 1 − beta2^t, where v should be.",
        "(m / c1, v / c2)",
        "(m / c1, v / c2 ** 2)",
    ),
    (
        "adam-correction-frozen",
        "Bias correction always uses t = 1.",
        "(1 - beta1 ** t, 1 - beta2 ** t)",
        "(1 - beta1, 1 - beta2)",
    ),
    ("adam-betas-swapped", "beta1 and beta2 are exchanged.", "self.betas", "self.betas[::-1]"),
    (
        "adam-corrected-moments-stored",
        "The bias-corrected moments are written back to the state.",
        "exp_avg=m, exp_avg_sq=v",
        "exp_avg=m_hat, exp_avg_sq=v / c2",
    ),
    (
        "adam-amsgrad-ignored",
        "amsgrad keeps the maximum but divides by v.",
        "v_hat = v_max / c2",
        "v_hat = v / c2",
    ),
    (
        "adam-amsgrad-corrected-maximum",
        "amsgrad keeps the maximum of the corrected v, not of v.",
        "and self.max_after_correction",
        "and True",
    ),
    (
        "adam-amsgrad-root-stored",
        "amsgrad stores √(v_max / c2) in place of v_max.",
        "max_exp_avg_sq=v_max",
        "max_exp_avg_sq=None if v_max is None else np.sqrt(v_hat)",
    ),
    ("adam-lr-decay-ignored", "lr_decay has no effect.", "(t - 1) * self.lr_decay", "0"),
)


def cases() -> list[Case]:
    r = Recipes(refopt.Adam, LOUD)
    return [
        *battery.standard(
            r, {"amsgrad": True, "weight_decay": 1 / 2}, {"lr_decay": 1 / 2, "weight_decay": 1 / 2}
        ),
        r.case("eps", "adam-eps-under-root adam-eps-misplaced", steps=2),
        r.case("eps-as-floor", "adam-eps-floor-confused", steps=3, eps=3 / 4, eps_as_floor=True),
        r.case(
            "bias-correction",
            "t-off-by-one adam-uncorrected adam-m-uncorrected adam-v-uncorrected adam-correction-outside-root adam-correction-frozen",
            steps=3,
        ),
        r.case("moments", "adam-betas-swapped adam-corrected-moments-stored", steps=3),
        r.case(
            "amsgrad",
            "adam-amsgrad-ignored adam-amsgrad-corrected-maximum adam-amsgrad-root-stored",
            steps=12,
            amsgrad=True,
        ),
        r.case("amsgrad-step-10", "adam-amsgrad-ignored", t=10, amsgrad=True),
        r.case(
            "weight-decay", "decay-ignored decay-of-the-other-kind", steps=3, weight_decay=1 / 2
        ),
        r.case("lr-decay", "adam-lr-decay-ignored", steps=3, lr_decay=1 / 2),
        r.case("own-step-count", "step-count-shared", shapes=[(3,), (2,)], steps=6, joins=4),
        r.case("step-count-saved", "step-count-lost-on-load", steps=6, reloads=4),
        r.case(
            "float16-zero-gradient",
            "16-bit-arithmetic",
            defaults=True,
            dtype="float16",
            x=np.ones(3),
            g=[0, 1e-4, 1],
            omitted=["state"],
        ),
        at_scale.huge(r),
    ]
