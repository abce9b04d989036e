import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.lora import OURS, THEIRS, in_float32, reports_of
from tests.pages import ROOT


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    return in_float32(tmp_path_factory.mktemp("smollm"))


def test_an_unchanged_file_gives_mlx_lms_losses(smollm):
    config = {"model": smollm, "iters": 5, "batch_size": 1, "num_layers": 4, "learning_rate": 1e-4}
    theirs, ours = ([r["train_loss"] for r in reports_of(c, config)] for c in (THEIRS, OURS))
    assert len(ours) == 5 and ours == pytest.approx(theirs, abs=1e-4)


def test_the_example_runs_outside_the_checkout(smollm):
    example = ROOT / "examples" / "lora"
    command = [Path(sys.executable).with_name("refopt"), "lora", "-c", example / "config.yaml"]
    command += ["--model", smollm, "--data", example, "--iters", "4", "--val-batches", "1"]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "4 steps taken" in text and Path("out/lora/adapters.safetensors").exists()
