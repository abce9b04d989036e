"""Cases and mistakes for SOAP.

A repeated eigenvalue leaves the basis open, and the step with it. That happens if the first
gradient is zero, or if its sides differ in length by more than one, since the longer side's
statistics then have several eigenvalues of zero. No case has either. The signs and the order of the
eigenvectors change no step, but they do change m, v and the bases, so those are never compared.
"""

from dataclasses import replace

import refopt
from conformance.protocol.case import Case
from conformance.protocol.requests import in_dialect
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

AMBIGUOUS = ("exp_avg", "exp_avg_sq", "left_basis", "right_basis")

MISTAKES = [
    *mistakes_in(
        refopt.SOAP.step,
        (
            "soap-first-step-counted",
            "Bias correction counts the first step, which adds nothing to m.",
            "beta1 ** (t - 1)",
            "beta1 ** t",
        ),
        (
            "soap-variance-not-rotated",
            "v averages the squares of the gradient in the parameter's own coordinates.",
            "h * h",
            "g * g",
        ),
        (
            "soap-rotated-back-wrongly",
            "The step is rotated back by Q_R and not by its transpose.",
            "n, _transposed(q_right)",
            "n, q_right",
        ),
        (
            "soap-shampoo-beta-ignored",
            "L and R decay at beta2, whatever shampoo_beta says.",
            "beta2 if self.shampoo_beta is None else self.shampoo_beta",
            "beta2",
        ),
    ),
    *mistakes_in(
        refopt.SOAP.refresh,
        (
            "soap-momentum-left-behind",
            "m stays in the old basis when the basis is refreshed.",
            "new.mT @ (basis @ m)",
            "m",
        ),
        (
            "soap-variance-not-sorted",
            "The columns of the basis are sorted, but v keeps its old order.",
            "np.take_along_axis(v, order.mT, axis=-2)",
            "v",
        ),
    ),
]


def cases() -> list[Case]:
    exaggerated = {
        "betas": (1 / 2, 3 / 4),
        "eps": 1 / 8,
        "weight_decay": 0.0,
        "precondition_frequency": 2,
    }
    r = Recipes(refopt.SOAP, exaggerated, shape=(3, 4))
    switched = {"weight_decay": 1 / 2, "decay_last": True, "bias_correction": False}
    essential = battery.essential(r, switched, shapes=[(2, 2), (3, 2), (3, 4)])
    idle = r.case("zero-gradients", "zero-gradient-skipped", shapes=[(2, 2)], steps=5)
    for step in idle.request["steps"][1::2]:
        step["gradients"]["w"] *= 0
    needs = ["like-pytorch_optimizer"]
    like = r.case("like-pytorch-optimizer", "state-dropped", shapes=[(2, 2)], steps=8, needs=needs)
    own = [
        # These four replace essential cases. One has a parameter that joins late, which the
        # dialect does not copy. One starts from a zero gradient, and two end before anything moves.
        replace(like, request=in_dialect(like.request, "pytorch_optimizer")),
        idle,
        r.case("first-step", "gradient-sign soap-first-step-counted", steps=2),
        r.case("bfloat16", "dtype-promoted", dtype="bfloat16", rate=1, steps=2, omitted=["state"]),
        r.case(
            "turns",
            "soap-variance-not-rotated soap-rotated-back-wrongly soap-momentum-left-behind",
            steps=4,
        ),
        r.case(
            "reordered",
            "soap-variance-not-sorted soap-shampoo-beta-ignored",
            steps=6,
            shampoo_beta=1 / 8,
        ),
        r.case(
            "long-sides",
            "gradient-sign",
            shapes=[(5, 2), (2, 4), (4, 4)],
            steps=4,
            max_precondition_dim=3,
            omitted=["state"],
        ),
        r.case(
            "ranks",
            "gradient-sign",
            shapes=[(), (3,), (3, 2, 2)],
            steps=4,
            needs=["any-rank"],
            omitted=["state"],
        ),
        r.case("vector", "gradient-sign", shapes=[(2,)], steps=4, precondition_vectors=True),
        r.case("stack", "gradient-sign", shapes=[(2, 3, 2)], steps=4, batch_axes=1),
        r.case("weight-decay", "decay-ignored", steps=3, weight_decay=1 / 2, omitted=["state"]),
    ]
    return [_unambiguous(case) for case in {case.id: case for case in essential + own}.values()]


def _unambiguous(case: Case) -> Case:
    paths = [f"state.{name}.{array}" for name in case.request["parameters"] for array in AMBIGUOUS]
    return case if "state" in case.omitted else replace(case, omitted=paths)
