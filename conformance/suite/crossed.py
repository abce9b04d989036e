"""Every option and every dtype in every situation of a run.

A kernel is compiled anew for each option and dtype, and its launcher has a path of its own for a
first step, a late parameter or a view. Many faults lie only where two of those meet.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.protocol.case import Case
from conformance.suite.at_scale import singly
from conformance.suite.in_practice import (
    in_groups,
    nearly_equal_groups,
    with_changed_settings,
    with_edited_parameters,
    with_feature,
)
from conformance.suite.recipes import Recipes, option_names

SHAPE = (2, 3)
SIXTEEN_BITS = ("bfloat16", "float16")

# Makes a case from the name of a situation, the mistake that it catches, and further arguments.
Make = Callable[..., Case]


def paused(make: Make) -> Case:
    """One parameter joins late, and another has no gradient for a step."""
    case = make("late-and-paused", "missing-gradient-as-zero", tensors=3, steps=4, joins=2)
    del case.request["steps"][1]["gradients"]["w0"]
    return case


def rolled_back(make: Make) -> Case:
    """The running optimizer goes back to the state that it had two steps before."""
    case = make("rolled-back", "state-stale-after-load", steps=5)
    case.request["steps"][1]["checkpoint"] = "keep"
    case.request["steps"][3]["checkpoint"] = "restore"
    return with_feature(case, "rollback")


def crowd(make: Make, is_mixed: bool) -> Case:
    """Tensors that come and go, among empty ones or of several dtypes, so that no two lists agree.

    A launcher sorts tensors into lists, and must keep each one's count and flags beside it.
    """
    shapes = [SHAPE, SHAPE, (3, 2), SHAPE, (1, 9), (3, 2), SHAPE, (1, 1)]
    if not is_mixed:
        shapes[0] = shapes[3] = (0, 3)
    name = "crowd-of-dtypes" if is_mixed else "crowd-with-empty"
    case = make(name, "missing-gradient-as-zero", shapes=shapes, steps=4, rate=1)
    request = case.request
    for step, absent in zip(request["steps"], ((2, 5, 7), (1, 5), (0, 4), (6,)), strict=True):
        step["gradients"] = {k: g for k, g in step["gradients"].items() if int(k[1:]) not in absent}
    if not is_mixed:
        return with_feature(with_feature(case, "missing-gradient"), "empty-tensor")
    for arrays in (request["parameters"], *(step["gradients"] for step in request["steps"])):
        arrays |= {k: arrays[k].astype("bfloat16") for k in ("w1", "w2", "w4") if k in arrays}
    _move_only_at_the_end(case)
    return replace(
        case, needs=sorted([*case.needs, "missing-gradient", "mixed-dtypes", "bfloat16"])
    )


def _move_only_at_the_end(case: Case) -> None:
    """No rounding of a 16-bit parameter is then carried from step to step."""
    for step in case.request["steps"][:-1]:
        step["learning_rate"] = 0.0


def _situations(recipes: Recipes, make: Make) -> Iterator[Case]:
    yield paused(make)
    # Neither 16-bit type can count this far. A rate that falls with t would hide the step.
    steady = {"relative_step": False} if hasattr(recipes.kind, "relative_step") else {}
    yield make("step-4099", "state-dropped", t=4099, **steady)
    yield in_groups(recipes, make("groups", "groups-ignored", tensors=4, steps=2), {})
    reused = make("reused-gradients", "gradient-buffer-kept", steps=3)
    yield with_feature(reused, "reused-gradients", reuses_gradients=True)
    yield make("transposed", "parameter-layout", steps=2, transposed="parameters")
    yield rolled_back(make)
    yield with_edited_parameters(make("edited", "edited-parameters-ignored", steps=3))
    # Two situations can also meet, so one run has most of them.
    late: dict[str, Any] = {"t": 4099, "reloads": 1, "transposed": "parameters", **steady}
    eventful = make("eventful", "state-lost-on-load", tensors=2, steps=4, joins=2, **late)
    yield with_edited_parameters(with_changed_settings(recipes, eventful))


def _made(
    recipes: Recipes, prefix: str, name: str, catches: str, tensors: int = 1, **settings: Any
) -> Case:
    id = f"{prefix}-{name}".lstrip("-")
    settings.setdefault("shapes", [SHAPE] * tensors)
    case = recipes.case(id, catches, **settings)
    if case.dtype in SIXTEEN_BITS:
        _move_only_at_the_end(case)
    return case


def cases(recipes: Recipes, *options: dict[str, Any]) -> Iterator[Case]:
    """For a Euclidean rule, whose `options` are the settings worth combining."""
    plain = partial(_made, recipes, "")
    yield rolled_back(plain)
    yield plain(
        "reloaded-before-joining", "state-lost-on-load", tensors=3, steps=4, joins=3, reloads=2
    )
    grouped = plain("reloaded-groups", "state-lost-on-load", tensors=4, steps=3, reloads=2)
    yield in_groups(recipes, grouped, {})
    for chosen in ({}, *singly(options)):
        own = replace(recipes, exaggerated=recipes.exaggerated | chosen)
        name = option_names(chosen)
        yield nearly_equal_groups(own, f"{name}-nearly-equal-groups".lstrip("-"))
        yield from (crowd(partial(_made, own, name), is_mixed) for is_mixed in (False, True))
    for dtype in SIXTEEN_BITS:
        make = partial(_made, recipes, dtype, dtype=dtype, rate=1)
        yield from _situations(recipes, make)
        yield with_feature(make("maximize", "maximize-ignored", steps=2), "maximize", maximize=True)
    for chosen in singly(options):
        own = replace(recipes, exaggerated=recipes.exaggerated | chosen)
        make = partial(_made, own, option_names(chosen))
        yield from _situations(own, make)
        yield make("float64", "float32-arithmetic", steps=3, dtype="float64")
        for dtype in SIXTEEN_BITS:
            yield make(dtype, "dtype-promoted", tensors=2, steps=3, dtype=dtype, rate=1)
            yield make(
                f"{dtype}-reloaded", "state-lost-on-load", steps=3, reloads=2, dtype=dtype, rate=1
            )
