"""Cases and mistakes for products of manifolds."""

import refopt
from conformance.cases.adam import LOUD
from conformance.protocol.case import Case
from conformance.suite.manifolds import MIXED, map_cases
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes
from refopt import Product

MISTAKES = [
    *mistakes_in(
        Product.distance,
        (
            "product-distances-added",
            "The factors' distances are added, where their squares should be.",
            " ** 2, axis=-1)",
            ", axis=-1) ** 2",
        ),
    ),
    *mistakes_in(
        Product.squared_lengths,
        (
            "product-shared-moment",
            "The factors share one second moment. Each has its own.",
            "np.broadcast_to(square, part.shape, subok=True)",
            "self.inner(x, u, u) * np.ones(part.size // u[..., 0].size)",
        ),
    ),
    *mistakes_in(
        Product.parts,
        (
            "product-matrix-by-columns",
            "A matrix factor is read from its part column by column and not row by row.",
            ".reshape(a.shape[:-1] + shape)",
            ".reshape(a.shape[:-1] + shape[::-1]).swapaxes(-len(shape), -1)",
        ),
    ),
]

MAPS = {"distance": "product-distances-added"} | dict.fromkeys(
    ["project", "project_tangent", "riemannian_gradient", "retract", "transport", "exp"],
    "product-matrix-by-columns",
)


def cases() -> list[Case]:
    adam = Recipes(refopt.RiemannianAdam, LOUD).on(MIXED, (3, 17))
    sgd = Recipes(refopt.RiemannianSGD, {"momentum": 3 / 4}).on(MIXED, (17,))
    return [
        *map_cases(MIXED, MAPS),
        adam.case("product/moments", "product-shared-moment", steps=4, reloads=2, stabilize=3),
        sgd.case("product/decay", "riemannian-decay-of-coordinates", steps=3, weight_decay=1 / 8),
    ]
