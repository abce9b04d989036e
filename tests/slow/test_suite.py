import os
from dataclasses import replace

from conformance import cases
from conformance.checking import runner
from conformance.suite import records
from conformance.suite.tolerances import check_sharp, with_expectations
from tests.conformance.test_catalogue import CATALOGUE, REFERENCE, diagnosed, pytestmark  # noqa: F401

GOLDEN = records.read()


def test_the_golden_records_are_current():
    def described(case):
        return vars(replace(case, request=None, expected={}))

    assert {c.id: described(c) for c in cases.recipes()} == {c.id: described(c) for c in GOLDEN}
    for case in GOLDEN:
        check_sharp(case)
    assert [case.id for case in GOLDEN if not records.agrees(case, with_expectations(case))] == []


def test_the_largest_cases_pass_the_reference_and_reject_their_mistake():
    for case in runner.select(["*/millions", "*/twenty-million"]):
        assert runner.check_case(REFERENCE, case).status == "passed"
        with CATALOGUE[case.catches[0]].planted():
            assert runner.check_case(REFERENCE, case).outputs


def test_nine_mistakes_in_ten_are_named_first():
    ids = list(CATALOGUE)[:: 1 if os.environ.get("THOROUGH") else 8]  # all take half an hour
    named = {id: diagnosed(id).mistakes for id in ids}
    first = sum(found[:1] == [id] for id, found in named.items())
    print(
        f"{first} of {len(named)} named first; not:",
        {k: v for k, v in named.items() if v[:1] != [k]},
    )
    assert first >= 0.9 * len(named)
    assert [id for id, found in named.items() if id not in found] == []
