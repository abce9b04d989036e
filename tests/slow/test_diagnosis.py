"""Faults that the catalogue lacks are located, on all the cases of a rule."""

import pytest

from tests.conformance.faulty import FAULTS, diagnosis_of


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_located_and_no_catalogued_mistake_is_blamed(fault):
    target, rule, words = FAULTS[fault]
    found = diagnosis_of(target, f"{rule}/*")
    assert [word for word in words if word not in str(found)] == []
    assert (found.mistakes, found.dialects, found.unexplained) == ([], [], [])
    # Under cautious="rescaled", a few wrong elements move all others, which is a second finding.
    assert [id for more in found.findings[1:] for id in more.cases if "rescaled" not in id] == []
