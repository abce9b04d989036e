"""PyTorch's Muon passes under its declaration, and `identify` finds that declaration."""

import torch

from conformance.checking import runner
from conformance.identifying.identify import identify
from conformance.targets.pytorch import TorchTarget

PRECISION = ("bfloat16-iterations", "16-bit-state")


def muon():
    return TorchTarget({"Muon": torch.optim.Muon})


def test_muon_passes_under_its_declaration_alone():
    target = muon()
    assert runner.check(target, runner.select(["muon/first-step"]))[0].status == "failed"
    target.declare({"Muon": {"like": "torch", "precision": PRECISION}})
    results = runner.check(target, runner.select(["muon/*"]))
    # What is left is its own bug, which docs/peers.md shows: bfloat16 parameters without Nesterov.
    failed = [result.case for result in results if result.status == "failed"]
    assert all("bfloat16" in c.needs and not c.request["settings"]["nesterov"] for c in failed)
    assert sum(result.status == "passed" for result in results) > 50


def test_identify_finds_that_declaration():
    (identity,) = identify(muon())
    assert identity.declaration.stated() == {"like": "torch", "precision": PRECISION}
