"""Under each precision, the catalogue's mistakes are still rejected. The rest are listed here."""

import pytest

from conformance import cases
from conformance.checking import runner
from conformance.targets.reference import ReferenceTarget

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# For each precision: its subject, and the mistakes that it cannot be told from.
ADMITTED = {
    "bfloat16-iterations": ("Muon", {"float32-arithmetic"}),
    "float32-angles": ("Rotary", {"rotary-float32-angles", "rotary-exact-angles"}),
    "stochastic-rounding": ("Adam", {"residual-dropped"}),
    "16-bit-state": ("Adam", {"residual-dropped"}),
    "bfloat16-state": ("Adam", {"float32-arithmetic"}),
    "8-bit-state": ("Adam", {"float32-arithmetic"}),
}


@pytest.mark.parametrize("precision", ADMITTED)
def test_planted_mistakes_still_fail(precision):
    subject, admitted = ADMITTED[precision]
    target = ReferenceTarget()
    target.declarations = {subject: {"precision": precision}}
    own = [case for case in runner.select() if case.subject == subject]
    # This also derives the tolerances, which must happen while the reference is right.
    assert [r.case.id for r in runner.check(target, own) if r.status == "failed"] == []
    mistakes = dict.fromkeys(id for case in own for id in case.catches)

    def is_rejected(id):
        likeliest_first = sorted(own, key=lambda case: id not in case.catches)
        with cases.catalogue()[id].planted():
            results = (runner.check_case(target, case) for case in likeliest_first)
            return any(result.status == "failed" and result.outputs for result in results)

    escaped = {id for id in mistakes if not is_rejected(id)}
    print(f"{precision}: {len(mistakes) - len(escaped)} of {len(mistakes)} rejected")
    assert escaped == admitted
