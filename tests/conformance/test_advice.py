import pytest

from conformance.checking import runner
from conformance.protocol.judge import Result
from conformance.reports.advice import NARROW_STATE, NARROWED_ON_LOAD, advice_on


@pytest.mark.parametrize(
    ("fails", "advice"),
    [
        (lambda case: "16" in case.dtype, [NARROW_STATE]),
        (lambda case: "16" in case.dtype and "reload" in case.needs, [NARROWED_ON_LOAD]),
        (lambda case: True, []),
        (lambda case: case.id.endswith("edges-bfloat16"), []),
    ],
)
def test_advice_is_given_only_where_it_fits(fails, advice):
    cases = runner.select(["adamw/*"])
    results = [Result("mine", case, "failed" if fails(case) else "passed") for case in cases]
    assert list(advice_on(results)) == advice
