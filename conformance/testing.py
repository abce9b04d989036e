"""The cases as parametrized pytest tests."""

from collections.abc import Callable

import pytest

from conformance.checking import runner
from conformance.protocol.case import Case
from conformance.targets.target import Target


def as_test(target: Target, *patterns: str) -> Callable[[Case], None]:
    """A test with one parameter per case that the target supports. Name it `test_…`."""
    cases = runner.cases_for(target, runner.select(patterns))
    supported = [case for case in cases if not target.lacks(case)]
    if not supported:
        raise ValueError(f"{target.name} supports none of the {len(cases)} cases")

    @pytest.mark.parametrize("case", supported, ids=[case.id for case in supported])
    def test(case: Case) -> None:
        result = runner.check_case(target, case)
        assert result.status == "passed", (
            f"{result.message} (it catches: {', '.join(case.catches)})"
        )

    return test
