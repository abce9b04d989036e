"""The suite proves that it can fail."""

import re

import pytest

from conformance import cases
from conformance.checking import runner
from conformance.checking.diagnosis import diagnose
from conformance.targets.reference import ReferenceTarget

# Those of millions of elements are left to the slow tests.
GOLDEN = [case for case in runner.select() if not case.id.endswith(("millions", "twenty-million"))]
CATALOGUE = cases.catalogue()
REFERENCE = ReferenceTarget()

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def naming(id):
    return [case for case in GOLDEN if id in case.catches]


@pytest.mark.slow
def test_the_reference_passes_every_case():
    assert [r.case.id for r in runner.check(REFERENCE, GOLDEN) if r.status != "passed"] == []


def test_ids_are_unique_and_each_case_names_a_catalogued_mistake():
    assert len(CATALOGUE) == sum(len(module.MISTAKES) for module in cases._modules()) >= 60
    assert len({case.id for case in GOLDEN}) == len(GOLDEN)
    assert all(case.catches and CATALOGUE.keys() >= set(case.catches) for case in GOLDEN)
    assert all(re.fullmatch(r"[a-z0-9-]+(/[a-z0-9-]+)+", case.id) for case in GOLDEN)


@pytest.mark.parametrize("id", CATALOGUE)
def test_every_case_rejects_by_value_the_mistake_that_it_names(id):
    assert naming(id)
    with CATALOGUE[id].planted():
        results = runner.check(REFERENCE, naming(id))
    # Without outputs, the mistake would merely have crashed.
    assert [r.case.id for r in results if r.status != "failed" or not r.outputs] == []


def diagnosed(id):
    """From the cases that name the mistake, and the small ones that have only one theme."""
    among = [c for c in GOLDEN if id in c.catches or not (c.is_large or c.id.count("-") > 2)]
    subject = naming(id)[0].subject
    with CATALOGUE[id].planted():
        results = runner.check(
            REFERENCE, [c for c in among if c.subject == subject and not c.pinned]
        )
    return diagnose(results)[0]


# The slow tests try many more.
@pytest.mark.parametrize("id", ["adam-eps-under-root", "yarn-always-truncates"])
def test_the_diagnosis_names_the_mistake(id):
    assert diagnosed(id).mistakes[0] == id
