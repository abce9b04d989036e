"""The standard sets of cases, which every rule gets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.protocol.requests import in_dialect, later_settings
from conformance.suite import at_scale, crossed, in_practice
from conformance.suite.essential import essential as essential
from conformance.suite.recipes import Recipes, option_names
from refopt.arrays import Shape

RANKS: list[Shape] = [(), (3,), (3, 2), (2, 3, 2), (2, 3, 1, 2)]


def trajectories(recipes: Recipes, prefix: str = "") -> Iterator[Case]:
    """What any rule must get right from step to step."""
    yield recipes.case(f"{prefix}trajectory", "rate-ignored", steps=12)
    yield recipes.case(f"{prefix}float64", "float32-arithmetic", steps=12, dtype="float64")
    yield recipes.case(
        f"{prefix}defaults",
        "rate-ignored",
        defaults=True,
        steps=12,
        rate=recipes.default_rate,
        **recipes.manifold_setting,
    )
    yield recipes.case(f"{prefix}first-step", "gradient-sign")
    yield recipes.case(f"{prefix}step-10", "state-dropped", t=10)


def lifecycle(recipes: Recipes) -> Iterator[Case]:
    """Late steps, memory layouts, several parameters, saving and loading, and dialects."""
    small = crossed.SHAPE if recipes.kind(**recipes.exaggerated).elementwise else recipes.shape
    for t in (2, 1000, 100_000):
        yield recipes.case(f"step-{t}", "state-dropped", t=t)
    yield recipes.case("transposed-parameter", "parameter-layout", transposed="parameters", steps=2)
    yield recipes.case("transposed-gradient", "gradient-layout", transposed="gradients", steps=2)
    yield recipes.case(
        "late-parameter", "missing-gradient-as-zero", shapes=[small] * 3, steps=5, joins=3
    )
    paused = recipes.case(
        "paused-parameter",
        "missing-gradient-as-zero",
        shapes=[small] * 3,
        steps=5,
        needs=["missing-gradient"],
    )
    for number, name in ((1, "w0"), (2, "w0"), (4, "w1")):
        del paused.request["steps"][number]["gradients"][name]
    yield paused
    yield recipes.case("save-and-load", "state-lost-on-load", steps=4, reloads=2)
    for dialect in recipes.kind.DIALECTS:
        case = recipes.case(
            f"like-{dialect}",
            "state-dropped",
            shapes=[small] * 2,
            steps=12,
            joins=3,
            needs=[f"like-{dialect}"],
        )
        yield replace(case, request=in_dialect(case.request, dialect))


def shapes_and_dtypes(recipes: Recipes, matrices: bool = False) -> Iterator[Case]:
    """Sizes, ranks, magnitudes and 16-bit types, for a rule that takes any tensor."""
    sizes: list[Shape] = [(1, n) if matrices else (n,) for n in (1, 7, 16, 33)]
    bulk, pattern = ((7, 73), (7, at_scale.SIDE)) if matrices else ((515,), (at_scale.ENTRIES,))
    decades = np.array([0, 1e-30, -1e-12, 1e-8, -1e-6, 1e-4, -1e-2, 1, -1e3, 1e9])
    as_shape = (2, -1) if matrices else (-1,)
    yield recipes.case("sizes", "tail-skipped", shapes=sizes, steps=2, omitted=["state"])
    yield recipes.case("ranks", "gradient-sign", shapes=RANKS, steps=2, needs=["any-rank"])
    yield at_scale.large(
        recipes,
        "large",
        "tail-skipped blocks-skipped",
        [(0, bulk)],
        [pattern],
        1,
        omitted=["state"],
    )
    yield recipes.case(
        "magnitudes",
        "gradient-sign",
        defaults=True,
        x=np.ones(10).reshape(as_shape),
        g=decades.reshape(as_shape),
        steps=2,
    )
    for dtype in ("bfloat16", "float16"):
        catches = "16-bit-blocks-skipped dtype-promoted"
        yield recipes.case(
            dtype, catches, dtype=dtype, shapes=sizes[-1:], rate=1, omitted=["state"]
        )
    extremes = np.array([0, 1e-4, 1e-3, 1, -1, 300]).reshape(as_shape)
    yield recipes.case(
        "float16-extremes",
        "dtype-promoted",
        defaults=True,
        dtype="float16",
        x=np.full(extremes.shape, 1 / 256),
        g=extremes,
        rate=1 / 64,
        omitted=["state"],
    )


def many_equal_tensors(recipes: Recipes, shape: Shape, prefix: str = "") -> Case:
    """More tensors than one kernel takes, for implementations that step several at once."""
    name, catches = f"{prefix}many-equal-tensors", "later-tensors-skipped tensors-swapped"
    return recipes.case(name, catches, shapes=[shape] * 14, steps=2, omitted=["state"])


def noisy_runs(
    recipes: Recipes,
    shapes: Sequence[Shape],
    *options: dict[str, Any],
    prefix: str = "",
    needs: Sequence[str] = (),
) -> Iterator[Case]:
    """Each set of options on tensors of several ranks, in a run that is not smooth."""
    for chosen in options:
        name = option_names([f"{prefix}rough", *chosen])
        yield recipes.case(
            name, "zero-rate-skipped", shapes=shapes, steps=6, rough=True, needs=needs, **chosen
        )


def late_steps(recipes: Recipes, prefix: str = "") -> Iterator[Case]:
    """Default decay rates are so slow that their corrections still act after 1,000 steps."""
    for t in (100, 2000):
        yield recipes.case(
            f"{prefix}defaults-step-{t}",
            "gradient-sign",
            defaults=True,
            t=t,
            steps=2,
            **recipes.manifold_setting,
        )


def standard(recipes: Recipes, *options: dict[str, Any], matrices: bool = False) -> list[Case]:
    """The cases that every Euclidean rule gets. `options` are the settings worth combining."""
    sized = at_scale.elementwise if recipes.kind.POINTWISE else at_scale.whole_tensors
    cases = [
        *trajectories(recipes),
        *late_steps(recipes),
        *lifecycle(recipes),
        *shapes_and_dtypes(recipes, matrices),
        *sized(recipes, *options),
        *in_practice.extremes(recipes),
        *in_practice.durations(recipes),
        *in_practice.layouts(recipes),
        *in_practice.reloads(recipes, *options),
        *in_practice.groups(recipes),
        *in_practice.changes(recipes),
        *crossed.cases(recipes, *options),
        *in_practice.maximizing(recipes, *options),
    ]
    # Many unequal tensors are among the cases at scale.
    cases.append(many_equal_tensors(recipes, (1, 9) if matrices else (9,)))
    # One shape comes twice, for implementations that batch equal shapes.
    shapes, everything = (
        [*RANKS, RANKS[2]],
        {k: v for chosen in options for k, v in chosen.items()},
    )
    cases += noisy_runs(recipes, shapes, {}, *options, needs=["any-rank"])
    own = recipes.kind().settings().items() - refopt.Rule().settings().items()
    later = later_settings(recipes.kind.__name__)
    flipped = {k: not value for k, value in own if isinstance(value, bool) and k not in later}
    variants = {"all-options": everything, "all-switches": everything | flipped}
    for name, chosen in variants.items():
        if chosen not in options:
            cases.append(
                recipes.case(
                    f"rough-{name}",
                    "zero-rate-skipped",
                    shapes=shapes,
                    steps=6,
                    rough=True,
                    needs=["any-rank", "any-combination"],
                    **chosen,
                )
            )
    return [*cases, in_practice.row_gradient(recipes)] if recipes.kind.POINTWISE else cases
