"""Builds cases on manifolds: of a single map, and of a Riemannian rule on each manifold."""

import inspect
from collections.abc import Iterator
from typing import Any

import refopt
from conformance.protocol.case import Case
from conformance.suite import battery
from conformance.suite.recipes import Recipes, call, generator, manifold_needs, ordinary, slug
from refopt import SPD, Grassmann, Lorentz, PoincareBall, Sphere, Stiefel
from refopt.arrays import Shape

MANIFOLDS: list[tuple[refopt.Manifold, Shape]] = [
    (Sphere(), (3, 5)),
    (PoincareBall(), (3, 5)),
    (Lorentz(), (3, 5)),
    (Stiefel(), (2, 5, 3)),
    (SPD(), (2, 3, 3)),
    (Grassmann(), (2, 5, 3)),
]

# With settings that are not the defaults: one point, and a batch of two axes.
CURVED: list[tuple[refopt.Manifold, list[Shape]]] = [
    (Sphere(), [(3,), (3,), (2, 2, 4)]),
    (PoincareBall(c=1 / 4), [(3,), (2, 2, 4)]),
    (Lorentz(k=4), [(3,), (2, 2, 4)]),
    (Stiefel(), [(3, 3), (2, 2, 4, 2)]),
    (SPD(), [(2, 2), (2, 2, 3, 3)]),
    (Grassmann(), [(3, 2), (2, 2, 2, 4)]),
]

MIXED = refopt.Product(
    (
        (Sphere(), (3,)),
        (PoincareBall(c=4), (2,)),
        (Lorentz(), (3,)),
        (Stiefel(), (3, 2)),
        (refopt.Euclidean(), (3,)),
    )
)


def rough_on_each(recipes: Recipes, **options: Any) -> Iterator[Case]:
    """A Riemannian rule with these options, in a rough run on every manifold."""
    for manifold, shapes in CURVED:
        yield from battery.noisy_runs(
            recipes.on(manifold, shapes[0]),
            shapes,
            options,
            prefix=f"{slug(type(manifold).__name__)}/",
        )


def map_case(
    manifold: refopt.Manifold,
    name: str,
    catches: str,
    suffix: str = "",
    dtype: str = "float32",
    needs: tuple[str, ...] = (),
    **chosen: Any,
) -> Case:
    """A case that calls one map, on random arguments except for the `chosen` ones."""
    subject = type(manifold).__name__
    id = f"{slug(subject)}/{name.replace('_', '-')}{suffix}"
    shapes = [*MANIFOLDS, (MIXED, (3, 17))]
    rng, shape = generator(id), next(s for m, s in shapes if type(m) is type(manifold))
    x = manifold.random(shape, rng)
    g, u, v = (ordinary(rng, shape) for _ in range(3))
    u, v = manifold.project_tangent(x, u / 6), manifold.project_tangent(x, v)
    values = {"x": x, "y": manifold.exp(x, u), "g": g, "u": u, "v": v}
    values |= {"project": {"x": x + g / 8}, "project_tangent": {"u": g}}.get(name, {}) | chosen
    taken = [key for key in inspect.signature(getattr(manifold, name)).parameters if key in values]
    switches = {key: values[key] for key in taken if isinstance(values[key], bool)}
    arguments = {key: values[key] for key in taken if key not in switches}
    wanted, settings = [name, *needs, *manifold_needs(manifold)], {"manifold": manifold} | switches
    return call(id, subject, catches, f"manifold.{name}", arguments, settings, wanted, dtype)


def map_cases(manifold: refopt.Manifold, maps: dict[str, str]) -> Iterator[Case]:
    """A case in float32 and one in float64 for each map, given with the mistakes it catches."""
    for name, catches in maps.items():
        yield map_case(manifold, name, catches)
        yield map_case(manifold, name, catches, "-float64", "float64")
