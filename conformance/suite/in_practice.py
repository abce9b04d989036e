"""The cases for how real programs call an optimizer, which every Euclidean rule gets."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.suite.at_scale import ENTRIES, large, singly
from conformance.suite.recipes import Recipes, generator, option_names, ordinary
from refopt.arrays import Shape

# For each hyperparameter, the ends of the range that training uses, and a value for a second group.
RANGES: dict[str, tuple[Any, Any, Any]] = {
    "betas": ((0.0, 0.25), (0.999, 0.99999), (1 / 2, 5 / 8)),
    "momentum": (0.03125, 0.9999, 1 / 4),
    "alpha": (0.125, 0.99999, 1 / 2),
    "rho": (0.125, 0.99999, 1 / 2),
    "eps": (1e-16, 4.0, 1 / 2),
    "weight_decay": (1e-4, 3.0, 1 / 4),
    "decay_rate": (-1.0, -1 / 16, -3 / 4),
    "clip_threshold": (1 / 16, 16.0, 1 / 2),
    "ns_steps": (1, 8, 1),
}


def with_feature(case: Case, feature: str, **keys: Any) -> Case:
    """The case with one more need, and these keys in its request."""
    return replace(case, request=case.request | keys, needs=sorted([*case.needs, feature]))


def _ranges_of(recipes: Recipes) -> dict[str, tuple[Any, Any, Any]]:
    own = recipes.kind().settings()
    return {k: ends for k, ends in RANGES.items() if np.shape(own.get(k, [])) == np.shape(ends[0])}


def extremes(recipes: Recipes) -> Iterator[Case]:
    """Each hyperparameter at both ends of its range, with inputs on which that shows."""

    def case(
        name: str, catches: str = "settings-clamped", scales: Any = (1, 1), **own: Any
    ) -> Case:
        x = scales[0] * ordinary(generator(name), recipes.shape)
        made = recipes.case(name, catches, x=x, steps=4, **own)
        # Gradients that grow and are far from even make an update that a clip acts on. But where
        # an average is nearly all the new gradient, they would fail the fair m + (1 − β)(g − m).
        power = 1 if name in ("low-betas", "low-momentum", "low-alpha", "low-rho") else 3
        for number, step in enumerate(made.request["steps"]):
            size = np.float32(scales[1] * 4**number)
            step["gradients"]["w"] = step["gradients"]["w"] ** power * size
        return made

    kind = recipes.kind
    yield case("low-rate", scales=(2**-20, 1), rate=1e-7)
    is_capped = hasattr(kind, "relative_step")
    yield case("high-rate", "state-dropped" if is_capped else "settings-clamped", rate=16.0)
    for name, (low, high, _) in _ranges_of(recipes).items():
        if name == "eps":
            # It shows only beside a gradient that is as small, or under a root, as its root.
            yield case(
                "low-eps", scales=(2**-20, 1e-8) if kind is refopt.AdaDelta else (1, 1e-15), eps=low
            )
        else:
            yield case(f"low-{option_names([name])}", **{name: low})
        yield case(f"high-{option_names([name])}", **{name: high})


def durations(recipes: Recipes) -> Iterator[Case]:
    """Counts that overflow 8 or 16 bits, a longer run, and steps with no gradient at all."""
    for t in (255, 65_535):
        yield recipes.case(f"across-step-{t + 1}", "state-dropped", t=t, steps=3)
    long = recipes.case("long-run", "rate-ignored", shapes=[(2, 3)], steps=34, rate=1 / 32)
    for number, step in enumerate(long.request["steps"]):
        step["learning_rate"] = min(number + 1, 35 - number) / 512
        step["gradients"]["w"] /= np.float32(0.75**number)
    yield long
    decay: dict[str, Any] = {"weight_decay": 1 / 2}
    for name, settings in {"zero-gradients": {}, "zero-gradients-weight-decay": decay}.items():
        idle = recipes.case(name, "zero-gradient-skipped", steps=5, **settings)
        for step in idle.request["steps"][0:4:2]:
            step["gradients"]["w"] *= 0
        yield idle


def layouts(recipes: Recipes) -> Iterator[Case]:
    """Views that are not contiguous or not aligned, and a caller's buffers that are used again."""

    def case(name: str, catches: str, shape: Shape, **settings: Any) -> Case:
        needs = ["any-rank"] * (len(shape) > 2)
        if not recipes.kind.POINTWISE:
            small = (3, 2, 2, 4) if len(shape) > 2 else (5, 7)
            return recipes.case(name, catches, shapes=[small], steps=2, needs=needs, **settings)
        return large(
            recipes, name, catches, [(0, shape)], [(ENTRIES // 2,)], needs=needs, **settings
        )

    filters, matrix = (24, 20, 3, 5), (70, 61)
    for layout, shape, roles, catches in (
        ("channels-last", filters, ["parameters"], "parameter-layout"),
        ("channels-last", filters, ["gradients"], "gradient-layout"),
        ("channels-last", filters, ["parameters", "gradients"], "parameter-layout"),
        ("transposed", matrix, ["parameters", "gradients"], "parameter-layout"),
        ("strided", matrix, ["parameters"], "strides-ignored"),
        ("strided", matrix, ["gradients"], "gradient-strides-ignored"),
        ("offset", matrix, ["parameters", "gradients"], "offset-ignored"),
    ):
        name = f"{layout}-{roles[0] if len(roles) == 1 else 'both'}"
        yield with_feature(
            case(name, catches, shape), "layout", layout=dict.fromkeys(roles, layout)
        )
    reloaded = case("channels-last-reloaded", "state-lost-on-load", filters, reloads=1)
    both = dict.fromkeys(["parameters", "gradients"], "channels-last")
    yield with_feature(reloaded, "layout", layout=both)
    reused = recipes.case("reused-gradients", "gradient-buffer-kept", steps=4)
    yield with_feature(reused, "reused-gradients", reuses_gradients=True)


def reloads(recipes: Recipes, *options: dict[str, Any]) -> Iterator[Case]:
    """Saving and loading in every dtype, and with the moments that options add."""
    yield recipes.case(
        "reloaded-float64", "state-narrowed-on-load", dtype="float64", steps=3, reloads=2
    )
    for dtype in ("bfloat16", "float16"):
        # The parameter first moves in the last step, so no rounding of it is carried along.
        x = ordinary(generator(dtype), (6, 8)) / 64
        case = recipes.case(
            f"reloaded-{dtype}", "state-narrowed-on-load", dtype=dtype, x=x, steps=3, reloads=2
        )
        for step in case.request["steps"][:2]:
            step["learning_rate"] = 0.0
        yield case
    for chosen in options:
        name = f"reloaded-{option_names(chosen)}"
        yield recipes.case(name, "state-lost-on-load", steps=6, reloads=3, **chosen)


def in_groups(recipes: Recipes, case: Case, third: dict[str, Any]) -> Case:
    """The case with two more groups: one with other hyperparameters, and one with these."""
    main = recipes.exaggerated.keys() - {"weight_decay"}
    other = {k: ends[2] for k, ends in _ranges_of(recipes).items() if k in main}
    given = [
        {"parameters": ["w1", "w3"], "lr_scale": 1 / 2, "settings": other},
        {"parameters": ["w2"], "lr_scale": 2.0, "settings": third},
    ]
    return with_feature(case, "groups", groups=refopt.into_item(given))


def groups(recipes: Recipes) -> Iterator[Case]:
    """Three groups with their own rates and hyperparameters, whose tensors alternate."""
    make = partial(recipes.case, catches="groups-ignored", shapes=[(2, 3)] * 5, steps=3)
    yield in_groups(recipes, make("groups"), {})
    yield in_groups(
        recipes, make("groups-without-decay", weight_decay=1 / 2), {"weight_decay": 0.0}
    )


def nearly_equal_groups(recipes: Recipes, name: str) -> Case:
    """After the first group, each differs from it in one number or switch, as a cache may miss."""
    own, defaults = recipes.exaggerated, recipes.kind().settings()
    changes: list[dict[str, Any]] = []
    # PyTorch reads the starting value of a sum from the constructor alone.
    for key in [key for key in own if key != "initial_accumulator_value"]:
        value = own[key]
        other = _ranges_of(recipes).get(key, (defaults[key],) * 3)[2]
        if isinstance(value, tuple):
            changes += [{key: (other[0], value[1])}, {key: (value[0], other[1])}]
        else:
            changes += [{key: other}] + [{key: 0.0}] * (key == "weight_decay" and value > 0)
    given = [(2.0, {}), *((1.0, change) for change in changes)]
    case = recipes.case(name, "groups-ignored", shapes=[(2, 2)] * (len(given) + 1), steps=3)
    groups = [
        {"parameters": [f"w{number}"], "lr_scale": scale, "settings": settings}
        for number, (scale, settings) in enumerate(given, 1)
    ]
    return with_feature(case, "groups", groups=refopt.into_item(groups))


def with_changed_settings(recipes: Recipes, case: Case, names: Iterable[str] = ()) -> Case:
    """Before its third step, a schedule changes these hyperparameters, or all but the decay."""
    changed = set(names) or recipes.exaggerated.keys() - {"weight_decay"}
    other = {k: ends[2] for k, ends in _ranges_of(recipes).items() if k in changed}
    case.request["steps"][2]["settings"] = refopt.into_item(other)
    return with_feature(case, "changed-settings")


def with_edited_parameters(case: Case) -> Case:
    """Before its third step, the caller gives the parameters other values."""
    rng, parameters = generator(f"{case.id} again"), case.request["parameters"]
    edited = {path: ordinary(rng, x.shape).astype(x.dtype) for path, x in parameters.items()}
    case.request["steps"][2]["parameters"] = edited
    return with_feature(case, "edited-parameters")


def changes(recipes: Recipes) -> Iterator[Case]:
    """Between two steps, a schedule changes hyperparameters, or the caller changes parameters."""
    make = partial(recipes.case, catches="changed-settings-ignored", steps=4)
    yield with_changed_settings(recipes, make("changed-settings"))
    decaying = make("changed-weight-decay", weight_decay=1 / 2)
    yield with_changed_settings(recipes, decaying, ["weight_decay"])
    if pair := recipes.exaggerated.get("betas"):
        second = make("changed-second-beta")
        second.request["steps"][2]["settings"] = {"betas": [pair[0], RANGES["betas"][2][1]]}
        yield with_feature(second, "changed-settings")
    yield with_edited_parameters(make("edited-parameters", catches="edited-parameters-ignored"))
    moved = with_edited_parameters(make("replaced-storage", catches="edited-parameters-ignored"))
    yield with_feature(moved, "replaced-storage", replaces_storage=True)


def maximizing(recipes: Recipes, *options: dict[str, Any]) -> Iterator[Case]:
    """The gradient changes its sign before anything else is done with it."""
    for chosen in ({}, *singly(options)):
        name = f"maximize-{option_names(chosen)}".rstrip("-")
        yield with_feature(
            recipes.case(name, "maximize-ignored", steps=3, **chosen), "maximize", maximize=True
        )


def row_gradient(recipes: Recipes, name: str = "row-gradient") -> Case:
    """A row-sparse step with a repeated row."""
    values = ordinary(generator(name), (4, *recipes.shape[1:]))
    gradient = {"indices": np.array([4, 1, 4, 0], np.int32), "values": values}
    coasts = "Adagrad" not in recipes.kind.__name__  # under a zero gradient
    catches = "repeated-rows-overwritten" + " idle-rows-step" * coasts
    return recipes.case(name, catches, shapes=[(6, *recipes.shape[1:])], g=gradient, t=10)
