"""NorMuon, and Muon with Polar Express, beside pytorch-optimizer in float64."""

import functools

import numpy as np
import pytest
import pytorch_optimizer
import torch
from pytorch_optimizer.optimizer.muon import base, normuon
from pytorch_optimizer.optimizer.utils.matrix import zero_power_via_newton_schulz_5

import refopt
from conformance.identifying.evidence import precision_of
from conformance.targets.reference import ReferenceTarget
from docs.peer_matrix import targets_of

SHAPES = [(6, 4), (3, 7), (5, 5), (8, 2, 3), (4, 2, 2, 3)]
POLAR = {"polar_express": True}, {"ns_coeffs": "polar_express"}
# Our settings and its own. Where it has None, they are the same.
NORMUON = [
    ({}, None),
    ({"momentum": 0.5, "beta2": 0.75, "nesterov": False, "ns_steps": 3}, None),
    ({"weight_decay": 0.1, "maximize": True}, None),
    (
        {"weight_decay": 0.1, "decoupled_decay": False},
        {"weight_decay": 0.1, "weight_decouple": False},
    ),
    ({"row_eps": 0.1}, {"eps": 0.1}),
    ({"scale": "adamw"}, {"use_adjusted_lr": True}),
    ({"scale": "adamw", "keep_norm": False}, {"update_scale": "match_rms"}),
    ({"ns_coefficients": (1.5, -0.5, 0.0)}, {"ns_coeffs": (1.5, -0.5, 0.0)}),
    POLAR,
    tuple(settings | {"ns_steps": 10} for settings in POLAR),
]


def assert_agree(rule, peer, settings, monkeypatch):
    # It iterates in bfloat16, and leaves out the margin on the norm that Polar Express's authors
    # have. Its function has arguments for both, which its optimizers do not pass.
    margin = 1.01 if rule.polar_express else 1.0
    exact = functools.partial(
        zero_power_via_newton_schulz_5, dtype=torch.float64, safety_factor=margin
    )
    for home in (base, normuon):
        monkeypatch.setattr(home, "zero_power_via_newton_schulz_5", exact)
    rng = np.random.default_rng(0)
    xs = [rng.standard_normal(shape) for shape in SHAPES]
    tensors = [torch.tensor(x) for x in xs]
    theirs = peer([{"params": tensors, "use_muon": True}], foreach=False, **settings)
    ours = refopt.Optimizer(rule, schedule=lambda step: 0.05 / (1 + step / 10))
    state = ours.init(xs)
    for step in range(50):
        gs = [rng.standard_normal(shape) for shape in SHAPES]
        theirs.param_groups[0]["lr"] = ours.schedule(step)
        for tensor, g in zip(tensors, gs, strict=True):
            tensor.grad = torch.tensor(g)
        theirs.step()
        xs, state = ours.step(xs, gs, state)
    for x, tensor in zip(xs, tensors, strict=True):
        np.testing.assert_allclose(x, tensor.numpy(), rtol=0, atol=1e-9)


@pytest.mark.parametrize(("ours", "theirs"), NORMUON, ids=str)
def test_normuon_agrees(ours, theirs, monkeypatch):
    rule = refopt.NorMuon.like("pytorch_optimizer", **ours)
    assert_agree(rule, pytorch_optimizer.NorMuon, theirs or ours, monkeypatch)


def test_muon_with_polar_express_agrees(monkeypatch):
    rule = refopt.Muon(weight_decay=0.0, **POLAR[0])
    assert_agree(rule, pytorch_optimizer.Muon, POLAR[1], monkeypatch)


def test_its_bfloat16_iterations_show():
    assert (
        "bfloat16-iterations"
        in precision_of(targets_of("pytorch_optimizer")[-1], "NorMuon").precision
    )
    assert not precision_of(ReferenceTarget(), "NorMuon").precision
