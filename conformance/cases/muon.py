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
        refopt.Muon.orthogonalize,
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
        r.case("no-lookahead", "muon-nesterov-forced", steps=3, nesterov=False),
        r.case(
            "weight-decay", "decay-ignored decay-of-the-other-kind", steps=2, weight_decay=1 / 2
        ),
    ]
