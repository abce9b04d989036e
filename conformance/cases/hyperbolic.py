"""Cases and mistakes for what the ball and Lorentz share: layers, and a learned curvature."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import refopt
from conformance.cases.adam import LOUD
from conformance.protocol.case import Case
from conformance.suite import in_practice
from conformance.suite.manifolds import map_case
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes, generator, ordinary, slug
from refopt import LearnedCurvature, Lorentz, PoincareBall
from refopt.manifolds import hyperbolic
from refopt.manifolds.hyperbolic import Hyperbolic

MODELS = [PoincareBall(c=4), Lorentz(k=4)]

MISTAKES = [
    *mistakes_in(
        Hyperbolic.exp0,
        (
            "hyperbolic-exp0-only-projects",
            "exp0 takes the tangent as a point and only projects it.",
            "self.exp(self.origin(u.shape), u)",
            "self.project(u)",
        ),
    ),
    *mistakes_in(
        Hyperbolic.log0,
        (
            "hyperbolic-log0-is-difference",
            "log0 gives the point's coordinates, which are not as long as its distance.",
            "self.log(self.origin(x.shape), x)",
            "self.project_tangent(self.origin(x.shape), x)",
        ),
    ),
    *mistakes_in(
        Hyperbolic.hyperplane_distance,
        (
            "hyperplane-distance-in-tangent-space",
            "The distance to a hyperplane is measured in the tangent space at p, as if it were flat.",
            "np.arcsinh(np.sinh(length / radius) * cosine)",
            "(length / radius * cosine)",
        ),
        (
            "hyperplane-sign-ignored",
            "`signed` has no effect on the distance to a hyperplane.",
            "if signed",
            "if not signed",
        ),
    ),
    *mistakes_in(
        Hyperbolic.pairwise_distance,
        (
            "pairwise-distance-transposed",
            "The distances between all pairs have a row for each y and not for each x.",
            "axis=-2",
            "axis=-1",
        ),
    ),
    *mistakes_in(
        hyperbolic.spatial_centroid,
        (
            "centroid-of-coordinates",
            "The centroid is the plain mean of the Lorentz model's spatial coordinates.",
            "np.sqrt(k / np.where(square == 0, 1, square))",
            "(1 / np.sum(w, axis=-2))",
        ),
        (
            "centroid-weights-ignored",
            "The centroid ignores the weights' sizes.",
            "np.abs(weights)",
            "np.ones_like(weights)",
        ),
        (
            "centroid-cancels",
            "The centroid forms z₀² − ‖z‖² directly, which cancels in float32 away from the origin.",
            "np.sum(w * lag, axis=-2) * np.sum(w * (time + along), axis=-2)",
            "abs(np.float32(np.sum(w * time, axis=-2)) ** 2 - np.float32(dot(z, z))[..., 0])",
        ),
    ),
    *mistakes_in(
        PoincareBall.distance,
        (
            "ball-distance-by-products",
            "‖x − y‖² is formed as ‖x‖² + ‖y‖² − 2⟨x, y⟩, which cancels in float32 near the rim.",
            "dot(x - y, x - y)",
            "abs(np.float32(dot(x, x)) + np.float32(dot(y, y)) - 2 * np.float32(dot(x, y)))",
        ),
    ),
    *mistakes_in(
        PoincareBall.mobius_matvec,
        (
            "ball-matvec-on-coordinates",
            "The matrix multiplies the point's coordinates and not its log0.",
            "self.exp0(self.log0(x) @ m.T)",
            "self.project(x @ m.T)",
        ),
    ),
    *mistakes_in(
        PoincareBall.to_lorentz,
        (
            "ball-to-lorentz-unit-time",
            "The conversion to the Lorentz model leaves the curvature out of the first coordinate.",
            " / np.sqrt(self.c)",
            "",
        ),
    ),
    *mistakes_in(
        Lorentz.mobius_matvec,
        (
            "lorentz-matvec-on-coordinates",
            "The matrix multiplies the point's spatial coordinates and not its log0.",
            "self.exp0(_after_zero(self.log0(x)",
            "self.project(_after_zero((x)",
        ),
    ),
    *mistakes_in(
        Lorentz.mobius_add,
        (
            "lorentz-addition-of-coordinates",
            "Möbius addition only adds the spatial coordinates.",
            " + share * s",
            "",
        ),
    ),
    *mistakes_in(
        Lorentz.to_ball,
        (
            "lorentz-to-klein",
            "The conversion divides by x₀ alone, which gives the Klein model and not the ball.",
            "(np.sqrt(self.k) + self.time(x))",
            "self.time(x)",
        ),
    ),
    *mistakes_in(
        LearnedCurvature.at,
        (
            "learned-curvature-stays-at-start",
            "The points step at the starting curvature and not at the present one.",
            "np.asanyarray(log_curvature, np.float64)",
            "self.start()",
        ),
    ),
    *mistakes_in(
        LearnedCurvature.gradient_through,
        (
            "learned-curvature-partial-gradient",
            "The curvature's gradient leaves out what the scaling of the points does to the loss.",
            "-np.sum",
            "0 * np.sum",
        ),
    ),
    *mistakes_in(
        LearnedCurvature.rescaled,
        (
            "learned-curvature-only-projects",
            "When the curvature changes, the points are projected but not scaled with the space.",
            " * factor",
            "",
        ),
    ),
]


def _layers(model: Hyperbolic) -> Iterator[Case]:
    is_ball, rng = isinstance(model, PoincareBall), generator(f"{model}")
    own = "ball" if is_ball else "lorentz"
    x, y = model.random((2, 3, 5), rng), model.random((2, 3, 5), rng)
    plane = {"x": x, "p": y[0], "a": model.log(y[0], y[1]) * np.array([[1], [-1], [1]])}
    rows: list[tuple[str, str, str, dict[str, Any]]] = [
        ("exp0", "", "hyperbolic-exp0-only-projects", {"u": model.log0(x)}),
        ("log0", "", "hyperbolic-log0-is-difference", {}),
        (
            "mobius_add",
            "",
            "ball-addition-reversed" if is_ball else "lorentz-addition-of-coordinates",
            {"x": x, "y": y},
        ),
        (
            "mobius_matvec",
            "",
            f"{own}-matvec-on-coordinates",
            {"m": ordinary(rng, (3, 5 if is_ball else 4)) / 2},
        ),
        ("centroid", "", "centroid-of-coordinates", {"x": x}),
        ("centroid", "-weighted", "centroid-weights-ignored", {"weights": ordinary(rng, (2, 3))}),
        ("hyperplane_distance", "", "hyperplane-distance-in-tangent-space", plane),
        ("hyperplane_distance", "-signed", "hyperplane-sign-ignored", plane | {"signed": True}),
        ("pairwise_distance", "", "pairwise-distance-transposed", {"x": x, "y": y[0]}),
        ("to_lorentz", "", "ball-to-lorentz-unit-time", {})
        if is_ball
        else ("to_ball", "", "lorentz-to-klein", {}),
    ]
    for name, suffix, catches, chosen in rows:
        yield map_case(model, name, catches, suffix, **chosen)
        yield map_case(model, name, catches, f"{suffix}-float64", "float64", **chosen)
    # Neighbours that are 8 units of radius from the origin.
    far = model.exp0(
        model.log0(x[0, 0]) * 8 / model.curvature**0.5 / model.distance(0 * x, x)[0, 0]
    )
    x, y = model.mobius_add(far, x[1]), model.mobius_add(far, y[1])
    cancels = "ball-distance-by-products" if is_ball else "lorentz-product-cancels"
    yield map_case(model, "pairwise_distance", cancels, "-far-out", x=x, y=y)
    yield map_case(model, "centroid", "centroid-cancels", "-far-out", x=x)


def _learned(case: Case) -> Case:
    """The case with one more parameter, which is the logarithm of its manifold's curvature."""
    request, rng = case.request, generator(case.id)
    learned = LearnedCurvature(refopt.from_item(request["settings"]["manifold"]))

    def with_curvature(arrays: dict[str, Any], value: Any) -> dict[str, Any]:
        return arrays | {learned.name: value.astype(case.dtype)}

    request = request | {
        "settings": request["settings"] | {"manifold": learned.into_item()},
        "parameters": with_curvature(request["parameters"], learned.start()),
        "steps": [
            step | {"gradients": with_curvature(step["gradients"], ordinary(rng, ()))}
            for step in request["steps"]
        ],
    }
    return replace(case, request=request, needs=sorted([*case.needs, "LearnedCurvature"]))


def _learning(model: Hyperbolic) -> Iterator[Case]:
    name = f"{slug(type(model).__name__)}/learned-curvature"
    catches = (
        "learned-curvature-stays-at-start learned-curvature-partial-gradient "
        "learned-curvature-only-projects"
    )
    adam = Recipes(refopt.RiemannianAdam, LOUD).on(model, (3, 5))
    sgd = Recipes(refopt.RiemannianSGD, {"momentum": 3 / 4}).on(model, (6, 5))
    rows = in_practice.row_gradient(sgd).request["steps"][0]["gradients"]["w"]
    yield _learned(adam.case(name, catches, steps=4, reloads=2, shapes=[(3, 5), (5,)]))
    yield _learned(sgd.case(f"{name}-rows", catches, steps=2, g=rows, rate=1 / 32))


def cases() -> list[Case]:
    return [case for model in MODELS for case in (*_layers(model), *_learning(model))]
