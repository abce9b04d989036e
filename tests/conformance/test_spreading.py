from pathlib import Path

import numpy as np
import pytest

from conformance.checking import runner
from conformance.protocol.judge import judge
from conformance.suite.spreading import can_spread, picks, spread
from conformance.targets.reference import ReferenceTarget
from conformance.targets.target import Target
from refopt.registry import rules

LARGE = [case for case in runner.select() if case.tensors]


def test_the_documented_method_is_the_runners():
    page = (Path(__file__).parents[2] / "docs/protocol.md").read_text(encoding="utf-8")
    names = {}
    exec(page[page.index("def entry") :].partition("```")[0], names)
    for length, entries, seed in ((1_052_651, 64, 0), (515, 16, 399), (3, 64, 7), (16, 16, 2)):
        places = np.linspace(0, length - 1, 99).astype(int).tolist()
        expected = [names["entry"](i, length, entries, seed) for i in places]
        assert picks(length, entries, seed)[places].tolist() == expected


def test_every_rule_has_a_million_elements_and_hundreds_of_tensors():
    for name, rule in rules().items():
        lists = [case.tensors for case in LARGE if case.subject == name]
        # A preconditioner of a matrix that repeats a pattern is singular.
        if rule.POINTWISE or name in ("Muon", "Adafactor") or can_spread(rule(), (8, 16)):
            assert max(np.prod(shape) for tensors in lists for _, shape in tensors) > 2**20
        assert max(map(len, lists)) >= 400


def test_gradients_differ_along_a_tensor_and_have_no_period():
    g = spread(runner.select(["adam/million"])[0]).request["steps"][0]["gradients"]["w0"].ravel()
    sizes = [abs(part).mean() for part in np.array_split(g, 4)]
    assert max(sizes) > 32 * min(sizes)
    assert all((g[shift:] == g[:-shift]).mean() < 0.08 for shift in 2 ** np.arange(20))


@pytest.mark.parametrize(
    "id", ["sgd/chunk-edges", "adafactor/tiles-33x70", "twiddle/adam/hundreds"]
)
def test_one_wrong_element_fails_a_large_case(id):
    case = spread(runner.select([id])[0])
    reply = ReferenceTarget().run(case.request)
    assert judge("", case, reply, True).status == "passed"
    name, x = list(case.request["parameters"].items())[-1]
    reply["parameters"][name].flat[-1] = x.flat[-1]
    assert judge("", case, reply, True).status == "failed"


def test_an_adapter_that_declares_everything_is_sent_no_later_key():
    class Everything(Target):
        supports = {"*": {"*"}}  # noqa: RUF012

    sent = [case for case in runner.select(["adam/*"]) if not Everything().lacks(case)]
    first = runner.select(["adam/first-step"])[0].request
    assert all(case.request.keys() == first.keys() for case in sent)
    for case in sent:
        shapes = [shape for _, shape in case.tensors]
        assert all(0 not in shape for shape in shapes)
        assert {x.dtype.name for x in case.request["parameters"].values()} == {case.dtype}
