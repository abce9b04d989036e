"""Cases and mistakes for Muon."""

import refopt
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = [
    *mistakes_in(
        refopt.Muon.step,
        (
            "muon-scale-from-unflattened-shape",
            "The scale k is read from the last two axes, not from the flattened matrix.",
            "*o.shape[1:]",
            "*x.shape[-2:]",
        ),
        (
            "muon-scale-missing",
            "The step is not scaled by the matrix's aspect ratio.",
            "lr * k *",
            "lr *",
        ),
    ),
    *mistakes_in(
        refopt.Muon.scale_factor,
        (
            "muon-scale-forced",
            'The step is scaled although scale is "none".',
            "'none': 1",
            "'none': max(1, rows / columns)",
        ),
    ),
    *mistakes_in(
        refopt.Muon.direction,
        (
            "muon-nesterov-ignored",
            "The Nesterov switch has no effect.",
            "if self.nesterov",
            "if False",
        ),
        (
            "muon-nesterov-forced",
            "Nesterov's direction is used though it is switched off.",
            "if self.nesterov",
            "if True",
        ),
    ),
    *mistakes_in(
        refopt.Muon.matrices,
        (
            "muon-stack-flattened",
            "A stack of matrices is orthogonalized as one matrix, with a row for each.",
            "self.batch_axes or 0",
            "0",
        ),
    ),
    *mistakes_in(
        refopt.Muon.orthogonalize,
        (
            "muon-first-polynomial-repeated",
            "Every iteration of Polar Express uses its first polynomial.",
            "polar_express(i)",
            "polar_express(0)",
        ),
        (
            "muon-margin-missing",
            "For Polar Express, the matrix is divided by its norm and not by 1.01 times that.",
            "POLAR_EXPRESS_MARGIN * size",
            "size",
        ),
        (
            "muon-iteration-short",
            "There is one Newton–Schulz iteration too few.",
            "range(self.ns_steps)",
            "range(self.ns_steps - 1)",
        ),
        (
            "muon-elementwise-square",
            "A² is taken elementwise and not as a matrix product.",
            "gram @ gram",
            "gram * gram",
        ),
        (
            "muon-coefficients-ignored",
            "The iteration uses the usual coefficients, whatever ns_coefficients says.",
            "self.ns_coefficients",
            "(3.4445, -4.775, 2.0315)",
        ),
        (
            "muon-spectral-norm",
            "The matrix is divided by its spectral norm and not its Frobenius norm.",
            "np.sqrt(np.sum(d * d))",
            "np.linalg.norm(d, 2)",
        ),
    ),
]


def cases() -> list[Case]:
    # Two iterations amplify rounding far less than five, so the tolerances stay sharp.
    r = Recipes(refopt.Muon, {"momentum": 3 / 4, "weight_decay": 0.0, "ns_steps": 2})
    return [
        *battery.standard(r, {"nesterov": False, "weight_decay": 1 / 2}, matrices=True),
        *battery.noisy_runs(
            r, [(3, 5), (5, 3), (4, 4)], {"weight_decay": 1 / 2}, prefix="matrices-"
        ),
        r.case("tall", "muon-scale-missing muon-nesterov-ignored", shapes=[(5, 3)], steps=2),
        r.case(
            "five-iterations",
            "muon-iteration-short muon-elementwise-square muon-spectral-norm",
            ns_steps=5,
        ),
        r.case(
            "convolution",
            "muon-scale-from-unflattened-shape",
            shapes=[(12, 3, 3, 1)],
            needs=["any-rank"],
        ),
        r.case(
            "coefficients", "muon-coefficients-ignored", ns_coefficients=(15 / 8, -5 / 4, 3 / 8)
        ),
        r.case(
            "scale-of-adamw", "muon-scale-missing", shapes=[(5, 3), (3, 5), (2, 9)], scale="adamw"
        ),
        r.case("unscaled", "muon-scale-forced", shapes=[(5, 3)], scale="none", needs=["unscaled"]),
        r.case(
            "stack",
            "muon-stack-flattened",
            shapes=[(2, 3, 2), (2, 3)],
            needs=["any-rank"],
            omitted=["state"],
            batch_axes=1,
        ),
        r.case(
            "polar-express",
            "muon-first-polynomial-repeated muon-margin-missing",
            omitted=["state"],
            ns_steps=5,
            polar_express=True,
        ),
        r.case(
            "bfloat16-iterations",
            "muon-iteration-short",
            omitted=["state"],
            ns_steps=1,
            ns_coefficients=(3 / 2, -1 / 2, 1 / 4),
            ns_dtype="bfloat16",
        ),
        r.case("no-lookahead", "muon-nesterov-forced", steps=3, nesterov=False),
        r.case(
            "weight-decay", "decay-ignored decay-of-the-other-kind", steps=2, weight_decay=1 / 2
        ),
    ]
