"""Every failure of a peer has one of the causes that docs/peers.md shows, and each still occurs."""

import fnmatch

import pytest
import torch

from conformance.checking import runner
from conformance.checking.diagnosis import diagnose
from conformance.identifying.identify import identify
from conformance.targets import open_targets
from conformance.targets.pytorch import TorchTarget
from tests.pages import ROOT, run_page

EVERYONE = ["*float16*", "*clipping/huge"]
CAUSES = {
    "torch": [
        *EVERYONE,
        "*fused*transposed-*",
        "*fused*sgd/late-parameter",
        "*muon/*",
        "*foreach*sgd/nesterov",
        "*rmsprop/negative-variance",
    ],
    "optax": [*EVERYONE, "*adafactor/float64"],
    "keras": [*EVERYONE, "*rmsprop/negative-variance"],
    "mlx.optimizers": [*EVERYONE, "*muon/convolution", "*muon/ranks", "*muon/rough*"],
    "geoopt": [
        "*riemannian-sgd/*",
        "*adam/lorentz/*",
        "*weight-decay",
        "*: lorentz/transport",
        "*: lorentz/log",
        "*far-out",
        "*near-rim",
        "*nearby",
    ],
}
FINDINGS = {
    "torch": ("torch (fused)", "sgd/bfloat16"),
    "mlx.optimizers": ("mlx.optimizers", "adam/float16-zero-gradient"),
    "geoopt": ("geoopt", "riemannian-sgd/sphere/momentum"),
}


@pytest.mark.parametrize("peer", CAUSES)
def test_failures_are_the_known_ones(peer):
    results = [result for target in open_targets(peer) for result in runner.check(target)]
    failed = [f"{r.target}: {r.case.id}" for r in results if r.status == "failed"]
    by_cause = [fnmatch.filter(failed, pattern) for pattern in CAUSES[peer]]
    assert all(by_cause) and set(failed) == set().union(*by_cause)
    assert sum(result.status == "passed" for result in results) > 90
    assert peer not in FINDINGS or ": ".join(FINDINGS[peer]) in failed


@pytest.mark.parametrize(
    ("peer", "cases", "mistake"),
    [
        ("torch", "sgd/*", "16-bit-blocks-skipped"),
        ("geoopt", "riemannian-sgd/*", "rsgd-first-gradient-doubled"),
    ],
)
def test_real_bugs_are_named(peer, cases, mistake):
    assert (
        mistake
        in diagnose(runner.check(open_targets(peer)[-1], runner.select([cases])))[0].mistakes
    )


@pytest.mark.parametrize("peer", ["torch", "optax", "keras", "mlx.optimizers"])
def test_identify_knows_each_library_by_its_outputs(peer):
    found, own = {i.subject: i for i in identify(open_targets(peer)[0])}, peer.split(".")[0]
    assert set(found["Adam"].libraries) & {"torch", "optax", "keras", "mlx"} == {own}
    assert own in found["RMSprop"].libraries
    assert not {"torch", "optax"} <= set(found["RMSprop"].libraries)


def test_a_users_class_is_wrapped_in_one_line():
    class Mine(torch.optim.SGD):
        def __init__(self, params, lr, momentum=0.0):
            super().__init__(params, lr, momentum)

    statuses = {
        r.case.id: r.status
        for r in runner.check(TorchTarget({"SGD": Mine}), runner.select(["sgd/*"], "float32"))
    }
    assert (statuses["sgd/trajectory"], statuses["sgd/nesterov"]) == ("passed", "unsupported")
    assert "failed" not in statuses.values()


def test_the_page_of_findings_runs():
    run_page(ROOT / "docs/peers.md")
