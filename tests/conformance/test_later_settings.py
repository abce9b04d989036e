"""An adapter that was written before a setting existed never hears of it."""

import pytest

from conformance.checking import runner
from conformance.targets.reference import ReferenceTarget


@pytest.mark.parametrize("like", [None, "optax"])
def test_an_adapter_for_protocol_1_passes(like):
    class Earlier(ReferenceTarget):
        supports = {"*": {"*"}}  # noqa: RUF012

        def run(self, request):
            assert "ns_coefficients" not in request["settings"]
            return super().run(request)

    Earlier.like = like
    results = runner.check(Earlier(), runner.select(["muon/*step*", "muon/co*"], "float32"))
    others = {result.case.id: result.status for result in results if result.status != "passed"}
    assert others == {"muon/coefficients": "unsupported"} and len(results) > 10
