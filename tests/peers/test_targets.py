"""Every failure of a peer has one of the causes that docs/peers.md shows, and each still occurs."""

import pytest
import torch

from conformance.checking import runner
from conformance.checking.diagnosis import diagnose
from conformance.identifying.identify import identify
from conformance.targets import open_targets
from conformance.targets.pytorch import TorchTarget
from tests.causes import EMPTY, FLOAT16, OVERFLOW, SUMS, VARIANCE, assert_traced
from tests.pages import ROOT, run_page

HALF = {FLOAT16: ["/float16-extremes", "/float16-zero-gradient"]}
NORM = {OVERFLOW: ["clipping/huge"]}
CENTERED = {VARIANCE: ["rmsprop/negative-variance"]}
CAUSES = {
    "torch": {
        **HALF,
        **NORM,
        **CENTERED,
        EMPTY: ["adafactor/*-empty"],
        "PyTorch's fused SGD skips whole blocks": [
            "(fused): sgd/*float16",
            "(fused): sgd/mixed-dtypes",
            "(fused): clipping/bfloat16",
        ],
        "PyTorch's fused kernels ignore strides": [
            "(fused): *transposed*",
            "(fused): */channels-last-*",
            "(fused): */strided-*",
            "(fused): *-eventful",
        ],
        "PyTorch's fused SGD fails when a parameter joins late": [
            "(fused): sgd/*late*",
            "(fused): sgd/*crowd-*",
            "(fused): sgd/*-joining",
        ],
        "PyTorch's foreach SGD adds Nesterov's term": [
            "(foreach): sgd/nesterov",
            "(foreach): sgd/nesterov*-equal-groups",
        ],
        "PyTorch's Muon normalizes its own momentum": [
            "muon/nesterov*-bfloat16*",
            "muon/nesterov*-of-dtypes",
        ],
        "PyTorch's Adafactor refuses a clipping threshold": ["adafactor/low-clip-threshold"],
        "PyTorch's NAdam and ASGD keep their scalars": ["nadam/float64", "asgd/float64"],
    },
    "optax": {
        FLOAT16: ["[/-]float16*"],
        **NORM,
        **CENTERED,
        EMPTY: ["muon/*-empty"],
        "optax's Adafactor computes its decay in float32": ["adafactor/*float64"],
        "optax's Rprop returns the previous step's move": ["rprop/*"],
        "optax's RAdam loses the digits of rho": ["radam/defaults", "radam/beta2-near-1"],
        "optax's Prodigy divides 0 by 0": ["prodigy/zero-gradients", "prodigy/rough*"],
    },
    "keras": {
        **HALF,
        **NORM,
        **CENTERED,
        "Keras's Adafactor ignores `relative_step=False`": ["adafactor/*-step-4099"],
        "Keras sums a bfloat16 norm in bfloat16": ["clipping/bfloat16"],
        "Keras's Lion refuses": ["lion/low-betas"],
        "Keras's ScheduleFreeAdamW decays the parameter": ["schedulefreeadamw/weight-decay"],
    },
    "mlx_optimizers": {
        **HALF,
        **NORM,
        "MLX scales Muon by the unflattened shape": [
            "muon/convolution",
            "muon/ranks",
            "muon/rough*",
        ],
        SUMS: ["/million*", "adafactor/long-vector", "muon/tiles-3x4100"],
    },
    "geoopt": {
        "geoopt's SGD counts the first gradient twice": ["riemannian-sgd/*"],
        "geoopt's formulas cancel": [
            "adam/lorentz/*",
            ": lorentz/transport",
            ": lorentz/log",
            "far-out",
            "near-rim",
            "nearby",
        ],
        "geoopt's midpoint adds": ["centroid*-float64"],
    },
}


@pytest.mark.parametrize("peer", CAUSES)
def test_failures_are_the_known_ones(peer):
    assert_traced(peer, CAUSES[peer], least_passed=100)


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
    target = open_targets(peer)[0]
    target.classes = {rule: target.classes[rule] for rule in ("Adam", "RMSprop")}
    found, own = {i.subject: i for i in identify(target)}, peer.split(".")[0]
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


def test_the_page_on_moving_a_run_runs():
    run_page(ROOT / "docs/from-pytorch.md")
