"""The cases as parametrized pytest tests."""

from collections.abc import Callable
from typing import Any

import pytest

from conformance.checking import runner
from conformance.protocol.case import Case
from conformance.suite import twins
from conformance.targets import open_targets
from conformance.targets.target import Target
from refopt.registry import check_registered


def as_test(target: Target, *patterns: str) -> Callable[[Case], None]:
    """A test with one parameter per case that the target supports. Name it `test_…`."""
    supported = _supported(target, runner.cases_for(target, runner.select(patterns)))

    @pytest.mark.parametrize("case", supported, ids=[case.id for case in supported])
    def test(case: Case) -> None:
        _assert_passes(target, case)

    return test


def as_test_of_rule(rule: Any, *patterns: str, device: str | None = None) -> Callable[[Case], None]:
    """A test that holds a registered subclass of `mlx_backend.Rule` to its twin in NumPy.

    It has one parameter per case. A case for which the twin gives no usable result is skipped.
    """
    twin = vars(rule).get("SPEC", rule)
    check_registered(twin)
    targets = open_targets("mlx_backend", device)
    for target in () if patterns else targets:
        target.hasten()
    recipes = _supported(targets[0], runner.select(patterns, among=twins.recipes_of(twin)))

    @pytest.mark.parametrize("recipe", recipes, ids=[recipe.id for recipe in recipes])
    def test(recipe: Case) -> None:
        try:
            case = twins.filled(recipe)
        except twins.NoCaseError as error:
            pytest.skip(str(error))
        for target in targets:
            if runner.sample_for(target, [case]):
                _assert_passes(target, case)

    return test


def _supported(target: Target, cases: list[Case]) -> list[Case]:
    if supported := [case for case in cases if not target.lacks(case)]:
        return supported
    raise ValueError(f"{target.name} supports none of the {len(cases)} cases")


def _assert_passes(target: Target, case: Case) -> None:
    result = runner.check_case(target, case)
    assert result.status == "passed", (
        f"{target.name}: {result.message} (it catches: {', '.join(case.catches)})"
    )
