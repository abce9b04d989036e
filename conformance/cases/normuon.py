"""Cases and mistakes for NorMuon."""

from typing import Any

import refopt
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = mistakes_in(
    refopt.NorMuon.step,
    (
        "normuon-moment-of-the-gradient",
        "The second moment is that of the gradient, and not of the orthogonalized matrix.",
        "(o * o).reshape(x.shape)",
        "g * g",
    ),
    (
        "normuon-moment-per-element",
        "Each element is divided by its own second moment, and not by its row's.",
        "_row_means(self.matrices(v))",
        "self.matrices(beta2 * state.row_var) + (1 - beta2) * o * o",
    ),
    (
        "normuon-filter-cut-into-rows",
        "A convolution has a second moment for each position in a filter, not one for the filter.",
        "_row_means(self.matrices(v))",
        "self.matrices(v * np.ones(x.shape))",
    ),
    (
        "normuon-norm-not-restored",
        "The step is not given its norm back after its rows are normalized.",
        "u * n / (_norms(u) + self.row_eps)",
        "u",
    ),
    (
        "normuon-norm-of-the-other-kind",
        "The step keeps the norm of the orthogonalized matrix where it should get a fixed one, "
        "or the reverse.",
        "if self.keep_norm",
        "if not self.keep_norm",
    ),
    (
        "normuon-eps-under-the-root",
        "row_eps is added to the second moment, and not to its root.",
        "np.sqrt(_row_means(self.matrices(v))) + self.row_eps",
        "np.sqrt(_row_means(self.matrices(v)) + self.row_eps)",
    ),
)


def cases() -> list[Case]:
    # As for Muon, two iterations keep the tolerances sharp.
    r = Recipes(refopt.NorMuon, {"momentum": 3 / 4, "beta2": 1 / 2, "ns_steps": 2}, (5, 3))
    ranks: dict[str, Any] = {"needs": ["any-rank"], "omitted": ["state"]}
    return [
        *battery.essential(r, {"nesterov": False, "weight_decay": 1 / 2}, matrices=True),
        r.case(
            "tall",
            "normuon-moment-of-the-gradient normuon-moment-per-element normuon-norm-not-restored "
            "normuon-norm-of-the-other-kind",
            steps=2,
        ),
        r.case("large-eps", "normuon-eps-under-the-root", row_eps=1 / 4),
        r.case("as-in-the-paper", "normuon-norm-of-the-other-kind", scale="adamw", keep_norm=False),
        r.case("convolution", "normuon-filter-cut-into-rows", shapes=[(5, 2, 2)], **ranks),
        r.case("stack", "muon-stack-flattened", shapes=[(2, 3, 2)], batch_axes=1, **ranks),
    ]
