"""Each precision admits real roundings, and no catalogued mistake but those that it declares."""

import numpy as np
import pytest

from conformance import cases
from conformance.checking import runner
from conformance.targets.reference import ReferenceTarget
from refopt import Muon
from tests.conformance.libraries import BFLOAT16, Library, in_8_bits, in_bfloat16

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# For each precision: its subject, and the mistakes that it cannot be told from.
ADMITTED = {
    "bfloat16-iterations": ("Muon", {"float32-arithmetic", "muon-margin-missing"}),
    "float32-angles": (
        "Rotary",
        {"rotary-float32-angles", "rotary-exact-angles", "dynamic-float32-stretch"},
    ),
    "stochastic-rounding": ("Adam", {"residual-dropped"}),
    "16-bit-state": ("Adam", {"residual-dropped"}),
    "bfloat16-state": ("Adam", {"float32-arithmetic", "state-narrowed-on-load"}),
    "8-bit-state": ("Adam", {"float32-arithmetic", "state-narrowed-on-load"}),
}


@pytest.mark.parametrize("precision", ADMITTED)
def test_planted_mistakes_still_fail(precision):
    subject, admitted = ADMITTED[precision]
    target = ReferenceTarget()
    target.declarations = {subject: {"precision": precision}}
    own = [case for case in runner.select() if case.subject == subject and "million" not in case.id]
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
    assert escaped == admitted & mistakes.keys()


def orthogonalize_in_bfloat16(rule, d):
    """Every operation is rounded by itself and so is every coefficient, as without any fusion."""

    def narrow(value):
        return np.asarray(value).astype(BFLOAT16).astype(np.float32)

    (a, b, c), is_tall = narrow(rule.ns_coefficients), d.shape[0] > d.shape[1]
    o = narrow(d.T if is_tall else d)
    o = narrow(o / max(narrow(np.linalg.norm(o)), rule.eps))
    for _ in range(rule.ns_steps):
        gram = narrow(o @ o.T)
        factor = narrow(narrow(b * gram) + narrow(narrow(c * gram) @ gram))
        o = narrow(narrow(a * o) + narrow(factor @ o))
    return (o.T if is_tall else o).astype(np.float64)


class NarrowMuon(Library):
    def run(self, request):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Muon, "orthogonalize", orthogonalize_in_bfloat16)
            return super().run(request)


ADAM = "betas eps weight_decay amsgrad float16 set-state reload"
LIBRARIES = {
    "bfloat16-iterations": NarrowMuon("Muon", "momentum weight_decay ns_steps nesterov set-state"),
    "stochastic-rounding": Library("Adam", ADAM, rounding="stochastic"),
    "bfloat16-state": Library("Adam", ADAM, in_bfloat16),
    "8-bit-state": Library("Adam", ADAM, in_8_bits(0)),
}


@pytest.mark.parametrize("precision", LIBRARIES)
def test_real_roundings_raise_no_false_alarm(precision):
    library = LIBRARIES[precision]
    assert any(result.status == "failed" for result in runner.check(library))
    library.declare({"precision": precision})
    results = runner.check(library)
    assert [(r.case.id, r.message) for r in results if r.status == "failed"] == []
    assert sum(result.status == "passed" for result in results) > 40
