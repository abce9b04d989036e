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
from conformance.suite.in_practice import in_groups, with_feature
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


def _made(
    recipes: Recipes, prefix: str, name: str, catches: str, tensors: int = 1, **settings: Any
) -> Case:
    id = f"{prefix}-{name}".lstrip("-")
    case = recipes.case(id, catches, shapes=[SHAPE] * tensors, **settings)
    if case.dtype in SIXTEEN_BITS:
        # The parameter moves only in the last step, so no rounding of it is carried along.
        for step in case.request["steps"][:-1]:
            step["learning_rate"] = 0.0
    return case


def cases(recipes: Recipes, *options: dict[str, Any]) -> Iterator[Case]:
    """For a Euclidean rule, whose `options` are the settings worth combining."""
    yield rolled_back(partial(_made, recipes, ""))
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
