"""Every failure has one of the causes that docs/peers.md shows, and each cause still occurs."""

import pytest
from torchao.optim import subclass_8bit

from conformance.checking import runner
from conformance.commands.main import main
from docs.peer_matrix import ADAPTERS, targets_of
from tests.causes import EMPTY, FLOAT16, SUMS, VARIANCE, assert_traced

NARROWED = "Loading rounds float32 state to the parameter's 16 bits"
CORRECTED = "optimi and HeavyBall store their averages bias-corrected"
INTERRUPTED = ["paused*", "crowd-*", "/changed-settings", "/changed-second-beta"]
# For each library, the least number of cases that it must pass, and the causes of its failures.
EXPECTED = {
    "tinygrad": (
        100,
        {
            "tinygrad cannot step a scalar": ["/ranks", "/rough*", "-and-scalars"],
            SUMS: ["muon/tiles-3x4100"],
        },
    ),
    "pytorch_optimizer": (400, {FLOAT16: ["/float16-extremes"], EMPTY: ["muon/*-empty"]}),
    "tfjs": (
        150,
        {
            "TensorFlow.js's AdaDelta steps with the stale average": ["adadelta/*"],
            "TensorFlow.js's centered RMSprop subtracts eps": ["rmsprop/*centered*"],
            VARIANCE: ["rmsprop/negative-variance"],
        },
    ),
    "timm": (
        400,
        {
            FLOAT16: ["/float16-extremes"],
            VARIANCE: ["rmsprop/negative-variance"],
            "timm's Adafactor ignores `scale_parameter`": [
                "adafactor/*-step-4099",
                "adafactor/*-eventful",
            ],
        },
    ),
    "torchao": (120, {"torchao's 8-bit Adam cannot run AMSGrad": ["/edges-amsgrad*"]}),
    "optimi": (
        230,
        {
            FLOAT16: ["/float16-extremes", "/float16-zero-gradient"],
            CORRECTED: INTERRUPTED,
            "optimi skips weight decay": ["adamw/*16-groups"],
        },
    ),
    "heavyball": (150, {NARROWED: ["/reloaded-*float16"], CORRECTED: INTERRUPTED}),
    "transformers": (
        95,
        {NARROWED: ["/reloaded-*float16", "16-rolled-back", "16-reloaded", "16-eventful"]},
    ),
    "mlx_lm": (
        15,
        {
            "mlx-lm's YaRN ignores": ["yarn-untruncated", "yarn-given-factor"],
            "mlx-lm's LongRoPE never uses": ["longrope-full"],
            "mlx-lm's dynamic scaling fails": ["dynamic-beyond"],
        },
    ),
}


@pytest.mark.parametrize("peer", EXPECTED)
def test_failures_are_the_known_ones(peer):
    least_passed, causes = EXPECTED[peer]
    assert_traced(peer, causes, least_passed)


@pytest.mark.parametrize(
    ("peer", "case"), [("timm", "muon/five-iterations"), ("transformers", "rotary/decode")]
)
def test_it_is_the_declared_precision_that_lets_it_pass(peer, case):
    target, cases = targets_of(peer)[-1], runner.select([case])
    assert [result.status for result in runner.check(target, cases)] == ["passed"]
    target.declare({cases[0].subject: {"precision": []}})
    assert [result.status for result in runner.check(target, cases)] == ["failed"]


def test_the_8_bit_path_of_torchao_is_reached(monkeypatch):
    (target,), cases = targets_of("torchao"), runner.select(["adamw/edges-step-10"])
    assert runner.check(target, cases)[0].status == "passed"
    right = subclass_8bit.dequant_with_qmap
    monkeypatch.setattr(
        subclass_8bit,
        "dequant_with_qmap",
        lambda codes, qmap, scale: right(codes, qmap, scale.roll(1)),
    )
    assert runner.check(target, cases)[0].status == "failed"


def test_an_adapter_runs_from_the_command_line():
    assert main(["check", "--target", f"{ADAPTERS}/optimi_adapter.py:target", "-k", "lion/*"]) == 0
