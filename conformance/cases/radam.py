"""Cases and mistakes for RAdam."""

import refopt
from conformance.protocol.case import Case
from conformance.suite.essential import essential
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

LOUD = {"betas": (3 / 4, 7 / 8), "eps": 1 / 16}

MISTAKES = mistakes_in(
    refopt.RAdam.step,
    (
        "rectified-adam-threshold-4",
        "Rectification starts once rho is above 4, as in the paper, and not above 5.",
        "rho > THRESHOLD",
        "rho > 4",
    ),
    (
        "rectified-adam-root-missing",
        "The step is multiplied by r², where it should be by r.",
        "lr * r * m_hat",
        "lr * r * r * m_hat",
    ),
    (
        "rectified-adam-v-uncorrected",
        "The second moment is not bias-corrected.",
        "np.sqrt(v / c2)",
        "np.sqrt(v)",
    ),
    (
        "rectified-adam-eps-misplaced",
        "eps is added after v is bias-corrected where it should be before, or the reverse.",
        "if self.eps_hat",
        "if not self.eps_hat",
    ),
    (
        "rectified-adam-early-steps-skipped",
        "The parameter does not move until rectification starts.",
        "x = x - lr * m_hat",
        "pass",
    ),
    (
        "rectified-adam-rho-in-float32",
        "rho is the difference of two large float32 numbers, and so has few right digits.",
        "effective_count(beta2, t)",
        "float(np.float32(2 / (1 - beta2) - 1) - 2 * t * np.float32(beta2) ** t / (1 - np.float32(beta2) ** t))",
    ),
)


def cases() -> list[Case]:
    r = Recipes(refopt.RAdam, LOUD)
    return [
        *essential(r, {"weight_decay": 1 / 2}, {"weight_decay": 1 / 2, "decoupled_decay": True}),
        r.case(
            "before-rectification",
            "rectified-adam-threshold-4 rectified-adam-early-steps-skipped",
            steps=5,
        ),
        r.case(
            "rectified",
            "rectified-adam-root-missing rectified-adam-v-uncorrected rectified-adam-eps-misplaced",
            t=6,
            steps=2,
        ),
        r.case(
            "beta2-near-1",
            "rectified-adam-rho-in-float32",
            shapes=[(3,)],
            t=4,
            steps=4,
            betas=(3 / 4, 0.9999),
        ),
    ]
