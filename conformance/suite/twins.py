"""Cases for a user's own rule. Its twin in NumPy is the reference, and nothing is stored."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.protocol.declaring import switches
from conformance.protocol.judge import judge
from conformance.suite.essential import essential
from conformance.suite.recipes import Recipes
from conformance.suite.spreading import spread
from conformance.suite.tolerances import check_sharp, outputs, with_expectations
from conformance.targets.reference import ReferenceTarget
from refopt.arrays import Kind
from refopt.stepping import unstarted

Twin = type[refopt.Rule[Any]]

# A rule may take steps far smaller than its rate, which only a higher rate brings into view.
RATE_FACTORS = (1, 16, 256)
# Over many more elements, MLX's own sum drifts on a CPU, and a rule that is right would fail.
BULK = (35, 260)


class NoCaseError(ValueError):
    """The twin cannot say what the result of a recipe should be."""


def check_has_twin(kind: Twin) -> None:
    """Raise if the rule was written only in MLX operations."""
    if not kind.HAS_TWIN:
        raise NoCaseError(
            f"{kind.__name__} has no twin in NumPy. Write the rule again as a subclass of "
            "refopt.Rule, and name that as its SPEC"
        )


def recipes_of(twin: Twin) -> list[Case]:
    """The essential battery, with hyperparameters and options that follow from the defaults."""
    check_has_twin(twin)
    blank = twin().blank_state((2, 2))
    may_start_from_rate = any(blank.kinds()[name] is Kind.EXACT for name in unstarted(blank))
    recipes = Recipes(twin, _exaggerated(twin), reads_rate_once=may_start_from_rate)
    return essential(recipes, *_options(twin), matrices=not _takes_vectors(twin), bulk=BULK)


def filled(recipe: Case) -> Case:
    """The case with the twin's expectations, or a NoCaseError that says why there are none."""
    try:
        results = outputs(recipe.request)
    except Exception as error:
        raise NoCaseError(f"the twin raises {type(error).__name__}: {error}") from error
    if not all(np.isfinite(value).all() for value in results.values() if value is not None):
        raise NoCaseError("the twin's result is not finite")
    for factor in RATE_FACTORS:
        case = with_expectations(_at_rate(recipe, factor))
        with contextlib.suppress(ValueError):
            check_sharp(case)
            break
    else:
        raise NoCaseError("rounding errors could hide the step")
    full = spread(case)
    if judge("twin", full, ReferenceTarget().run(full.request), True).status != "passed":
        raise NoCaseError("the twin's result depends on the place of an element or a tensor")
    return case


def _at_rate(case: Case, factor: float) -> Case:
    def scaled(table: dict[str, Any]) -> dict[str, Any]:
        return table | {"learning_rate": factor * table["learning_rate"]}

    settings, steps = scaled(case.request["settings"]), [*map(scaled, case.request["steps"])]
    return replace(case, request=case.request | {"settings": settings, "steps": steps})


def _own_settings(twin: Twin) -> dict[str, Any]:
    return {k: v for k, v in twin().settings().items() if k not in refopt.Rule().settings()}


def _is_valid(twin: Twin, settings: dict[str, Any]) -> bool:
    try:
        twin(**settings)
    except (TypeError, ValueError):
        return False
    return True


def _exaggerated(twin: Twin) -> dict[str, Any]:
    """Slow decays become fast, and tiny numbers large. Neighbours differ, so that a swap shows."""
    decays, sizes = itertools.cycle((3 / 4, 7 / 8, 5 / 8)), itertools.cycle((1 / 8, 1 / 16, 3 / 16))

    def louder(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(louder, value))
        if not isinstance(value, float):
            return value
        if 7 / 8 < value < 1:
            return next(decays)
        return next(sizes) if 0 <= value < 1 / 16 else value * 7 / 8

    chosen: dict[str, Any] = {}
    for name, default in _own_settings(twin).items():
        if (value := louder(default)) != default and _is_valid(twin, chosen | {name: value}):
            chosen[name] = value
    return chosen


def _options(twin: Twin) -> Iterator[dict[str, Any]]:
    """Each other value of a switch, a number in place of None, and a short period or count."""
    choices, exaggerated = switches(twin.__name__), _exaggerated(twin)
    for name, default in _own_settings(twin).items():
        others = choices.get(name, (1 / 2, 2) if default is None else ())
        others = (2,) if type(default) is int and name not in choices else others
        for value in others:
            if value != default and _is_valid(twin, exaggerated | {name: value}):
                yield {name: value}


def _takes_vectors(twin: Twin) -> bool:
    rule, x = twin(), np.arange(1.0, 4)
    try:
        rule.step(x, x, rule.init(x))
    except Exception:
        return False
    return True
