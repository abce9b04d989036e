"""Cases and mistakes for Shampoo.

A root does not depend on which eigenvectors a decomposition picks. But the statistics of a matrix
that is not square start with eigenvalues of zero, and float32's rounding of those is as large as
the default damping. So the cases with the defaults have square matrices, and the others more
damping.
"""

import refopt
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = [
    *mistakes_in(
        refopt.Shampoo.step,
        (
            "shampoo-square-roots",
            "Each of the two sides gets the power −1/2 and not −1/4.",
            "1 / (2 * len(layout.sides))",
            "1 / 2",
        ),
        (
            "shampoo-power-counts-skipped-side",
            "The power stays −1/4 although only one side is preconditioned.",
            "1 / (2 * len(layout.sides))",
            "1 / 4",
        ),
        (
            "shampoo-first-turn-late",
            "The roots are first computed after a whole period, and are the identity until then.",
            "is_turn(t,",
            "is_turn(t + 1,",
        ),
        (
            "shampoo-statistics-of-momentum",
            "L and R are built from the momentum and not from the gradient.",
            "g = g.reshape(layout.shape)",
            "g = m.reshape(layout.shape)",
        ),
        (
            "shampoo-graft-over-stack",
            "The length of Adam's step is taken over a whole stack and not for each matrix.",
            "_frobenius(a.reshape(layout.shape)), _frobenius(d)",
            "np.linalg.norm(a), np.linalg.norm(d)",
        ),
    ),
    *mistakes_in(
        refopt.Shampoo.inverse_root,
        (
            "shampoo-damping-absolute",
            "The damping is added as it is, and not as a share of the largest eigenvalue.",
            "self.damping * values[..., :1]",
            "self.damping",
        ),
    ),
]


def cases() -> list[Case]:
    exaggerated = {
        "beta1": 1 / 2,
        "beta2": 3 / 4,
        "eps": 1 / 8,
        "damping": 1 / 16,
        "precondition_frequency": 3,
    }
    r = Recipes(refopt.Shampoo, exaggerated, shape=(2, 4))
    plain = {"beta2": None, "graft": False, "matrix_eps": 1 / 4}
    coupled = {"weight_decay": 1 / 2, "decoupled_decay": False, "bias_correction": False}
    return [
        *battery.essential(r, plain, coupled, shapes=[(2, 2), (5, 3), (1, 7)]),
        r.case(
            "between-turns",
            "shampoo-first-turn-late shampoo-square-roots shampoo-statistics-of-momentum",
            steps=2,
        ),
        r.case("ungrafted", "shampoo-damping-absolute", steps=4, graft=False, omitted=["state"]),
        r.case(
            "long-sides",
            "shampoo-power-counts-skipped-side",
            shapes=[(5, 2), (2, 4), (4, 4)],
            steps=4,
            max_precondition_dim=3,
            omitted=["state"],
        ),
        r.case(
            "ranks",
            "gradient-sign",
            shapes=[(), (3,), (2, 3, 2)],
            steps=4,
            needs=["any-rank"],
            omitted=["state"],
        ),
        r.case("vector", "gradient-sign", shapes=[(3,)], steps=4, precondition_vectors=True),
        r.case("stack", "shampoo-graft-over-stack", shapes=[(2, 3, 2)], steps=2, batch_axes=1),
        r.case(
            "weight-decay",
            "decay-ignored decay-of-the-other-kind",
            steps=2,
            weight_decay=1 / 2,
            omitted=["state"],
        ),
    ]
