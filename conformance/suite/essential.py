"""A slim battery: the cases that catch the most, in a tenth of the standard one's bytes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.protocol.requests import in_dialect
from conformance.suite import at_scale
from conformance.suite.in_practice import row_gradient, with_feature
from conformance.suite.recipes import Recipes, option_names
from conformance.suite.spreading import can_spread
from refopt.arrays import Shape
from refopt.tree_values import has_tree_values

SMALL = (2, 3)
VECTORS: list[Shape] = [(1,), (7,), (33,)]
MATRICES: list[Shape] = [(1, 7), (5, 3), (3, 11)]
RANKS: list[Shape] = [(), (3,), (2, 3, 2), (2, 3, 1, 2)]
PATTERN, MILLION = (8, 16), (130, 8100)


def essential(
    recipes: Recipes,
    *options: dict[str, Any],
    matrices: bool = False,
    shapes: Sequence[Shape] = (),
    bulk: Shape = MILLION,
) -> list[Case]:
    """The cases for a rule with any kind of state.

    Args:
        options: Each is a set of settings that is worth a run of its own.
        matrices: The rule is defined for matrices, so a target need not take vectors.
        shapes: For a rule whose step is ambiguous on some shapes, a few on which it is not. No
            case then has any shape but these and the one of the recipes.
        bulk: The shape of the one large matrix, which a rule gets if its state can be spread.
    """
    rule = recipes.kind(**recipes.exaggerated)
    small = min(shapes, key=math.prod, default=SMALL)
    unequal = shapes or (MATRICES if matrices else VECTORS)
    ranks = [] if shapes else [s for s in RANKS if _allows(rule.check_parameter, s, "float32")]
    cases = [
        *_runs(recipes, small),
        *_lifecycle(recipes, small),
        *_tensors(recipes, small, unequal, ranks),
        *_changes(recipes, small),
    ]
    names = [option_names(["rough", *chosen]) for chosen in ({}, *options)]
    for name, chosen in zip(names, ({}, *options), strict=True):
        if names.count(name) > 1:
            name = option_names([name, *(str(value).lower() for value in chosen.values())])
        cases.append(recipes.case(name, "zero-rate-skipped", steps=6, rough=True, **chosen))
    if not shapes and can_spread(rule, PATTERN):
        cases.append(_large(recipes, bulk))
    if recipes.kind.point_to_evaluate is not refopt.Rule.point_to_evaluate:
        cases.append(recipes.case("evaluation", "evaluation-ignored", steps=6, evaluates=True))
    table = (6, *recipes.shape[1:])
    if _allows(rule.check_row_gradient, table, rule.works_by_row(table)):
        rows = row_gradient(replace(recipes, shape=(6, 2)))
        cases.append(replace(rows, catches=["repeated-rows-overwritten"]))
    return cases


def _allows(check: Callable[..., None], *arguments: Any) -> bool:
    try:
        check(*arguments)
    except (TypeError, ValueError):
        return False
    return True


def _large(recipes: Recipes, shape: Shape) -> Case:
    if math.prod(shape) > 2**20:
        return at_scale.large(recipes, "million", "long-tensor-cut-off", [(0, shape)], [PATTERN], 1)
    return at_scale.large(recipes, "large", "last-tile-skipped", [(0, shape)], [PATTERN], 1)


def _runs(recipes: Recipes, small: Shape) -> Iterator[Case]:
    catches = "state-dropped" if recipes.reads_rate_once else "rate-ignored"
    plain = partial(recipes.case, defaults=True, rate=recipes.default_rate, shapes=[small])
    yield recipes.case("trajectory", catches, steps=12)
    yield recipes.case("float64", "float32-arithmetic", shapes=[small], steps=12, dtype="float64")
    yield plain("defaults", catches, steps=12)
    yield recipes.case("first-step", "gradient-sign")
    yield recipes.case("step-10", "state-dropped", t=10)
    yield plain("defaults-step-2000", "gradient-sign", t=2000, steps=2)
    yield recipes.case("across-step-65536", "state-dropped", shapes=[small], t=65_535, steps=3)
    for dialect in recipes.kind.DIALECTS:
        name = f"like-{dialect}"
        case = recipes.case(
            option_names([name]),
            "state-dropped",
            shapes=[small] * 2,
            steps=8,
            joins=3,
            needs=[name],
        )
        yield replace(case, request=in_dialect(case.request, dialect))


def _lifecycle(recipes: Recipes, small: Shape) -> Iterator[Case]:
    paused = recipes.case(
        "late-and-paused", "missing-gradient-as-zero", shapes=[small] * 3, steps=5, joins=3
    )
    for number, name in ((1, "w0"), (4, "w1")):
        del paused.request["steps"][number]["gradients"][name]
    yield paused
    yield recipes.case("save-and-load", "state-lost-on-load", shapes=[small], steps=5, reloads=3)
    idle = recipes.case("zero-gradients", "zero-gradient-skipped", shapes=[small], steps=5)
    for step in idle.request["steps"][0:4:2]:
        step["gradients"]["w"] *= 0
    yield idle
    climbing = recipes.case("maximize", "maximize-ignored", shapes=[small], steps=3)
    yield with_feature(climbing, "maximize", maximize=True)


def _tensors(
    recipes: Recipes, small: Shape, unequal: Sequence[Shape], ranks: Sequence[Shape]
) -> Iterator[Case]:
    make = partial(recipes.case, omitted=["state"])
    if ranks:
        yield make("ranks", "gradient-sign", shapes=ranks, steps=3, needs=["any-rank"])
    largest = max(unequal, key=math.prod)
    yield make("bfloat16", "dtype-promoted", dtype="bfloat16", shapes=[largest], rate=1)
    yield make("float16", "dtype-promoted", dtype="float16", rate=1, t=10)
    # Three patterns differ in the size of their gradients, so that a sum over a stack shows.
    equal = [(number % 3, small) for number in range(14)]
    case = at_scale.large(
        recipes,
        "many-equal-tensors",
        "later-tensors-skipped",
        equal,
        [small] * 3,
        omitted=["state"],
    )
    for step in case.request["steps"]:
        step["gradients"]["w1"] *= 4
        step["gradients"]["w2"] /= 4
    yield case
    yield at_scale.copies(
        recipes, "hundreds", "later-tensors-skipped", [*unequal], small, omitted=["state"]
    )


def _other_numbers(recipes: Recipes) -> dict[str, Any]:
    """Halfway between each exaggerated number and its default, so valid and still telling."""
    defaults = recipes.kind().settings()
    return {
        name: np.mean([value, defaults[name]], axis=0).tolist()
        for name, value in recipes.exaggerated.items()
        if name != "learning_rate"
        and np.shape(value) == np.shape(defaults[name])
        and all(np.asarray(own).dtype.kind == "f" for own in (value, defaults[name]))
        and value != defaults[name]
    }


def _changes(recipes: Recipes, small: Shape) -> Iterator[Case]:
    """Hyperparameters that differ between groups, and that a schedule changes."""
    other = _other_numbers(recipes)
    are_free = not has_tree_values(recipes.kind())
    groups = [
        {"parameters": ["w1"], "lr_scale": 1 / 2, "settings": other if are_free else {}},
        {"parameters": ["w2"], "lr_scale": 2.0, "settings": {}},
    ]
    grouped = recipes.case(
        "groups", "groups-ignored", shapes=[small] * 3, steps=3, omitted=["state"]
    )
    yield with_feature(grouped, "groups", groups=groups)
    if other:
        changed = recipes.case(
            "changed-settings", "changed-settings-ignored", shapes=[small], steps=5
        )
        changed.request["steps"][2]["settings"] = other
        yield with_feature(changed, "changed-settings")
