"""An adapter that was written before a setting existed never hears of it."""

import pytest

from conformance.checking import runner
from conformance.targets.reference import ReferenceTarget

UNHEARD_OF = {
    "Muon": {"ns_coefficients", "polar_express", "ns_dtype", "batch_axes"},
    "Adam": {"eps_as_floor"},
    "RMSprop": {"eps_as_floor", "bias_correction", "initial_accumulator_value"},
}


class Earlier(ReferenceTarget):
    supports = {"*": {"*"}}  # noqa: RUF012

    def run(self, request):
        assert not UNHEARD_OF[request["rule"]] & request["settings"].keys()
        assert request["settings"].get("scale") != "none"
        return super().run(request)


@pytest.mark.parametrize("like", [None, "optax", "mlx"])
@pytest.mark.parametrize(
    ("rule", "later_case"),
    [("muon", "coefficients"), ("adam", "eps-as-floor"), ("rmsprop", "initial-average")],
)
def test_an_adapter_for_protocol_1_passes(like, rule, later_case):
    target = Earlier()
    target.like = like
    results = runner.check(
        target,
        runner.select([f"{rule}/{n}*" for n in ("trajectory", "rough", later_case)], "float32"),
    )
    statuses = {result.case.id: result.status for result in results}
    assert statuses[f"{rule}/{later_case}"] == "unsupported"
    assert "failed" not in statuses.values() and statuses[f"{rule}/trajectory"] == "passed"


def test_a_name_that_is_new_to_one_rule_is_still_sent_for_another():
    (case,) = runner.select(["muon/*trajectory"])
    assert {"eps_as_floor", "bias_correction"} <= case.request["settings"].keys()
    assert Earlier().declares("Muon", "eps_as_floor")
