import sys
from pathlib import Path
from types import SimpleNamespace

import mlx_lm.lora
import pytest
import yaml
from mlx_lm.models import llama
from mlx_lm.tuner.callbacks import SUPPORT_CALLBACK, TrainingCallback

from conformance.commands.main import main
from tests.lora import tiny


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def config(model, tmp_path, monkeypatch):
    """Writes config.yaml in a folder of the test's own, with these changes."""
    monkeypatch.chdir(tmp_path)
    block = llama.TransformerBlock
    monkeypatch.setattr(block, "__call__", block.__call__)  # grad_checkpoint replaces it for good
    usual = {
        "model": str(model),
        "data": str(tiny.write_data(tmp_path / "data")),
        "train": True,
        "num_layers": 2,
        "batch_size": 2,
        "iters": 8,
        "learning_rate": 1e-3,
        "steps_per_report": 1,
        "steps_per_eval": 5,
        "val_batches": 2,
        "save_every": 4,
    }

    def write(**changes):
        Path("config.yaml").write_text(yaml.safe_dump(usual | changes))

    write()
    return write


@pytest.fixture
def reports(monkeypatch):
    """What the latest run has told a service. `after` is called with each iteration."""
    seen = SimpleNamespace(train=[], valid=[], after=lambda iteration: None)

    class Service(TrainingCallback):
        def __init__(self, **_):
            seen.train, seen.valid = [], []

        def on_train_loss_report(self, report):
            seen.train.append(report)
            seen.after(report["iteration"])

        def on_val_loss_report(self, report):
            seen.valid.append(report)

    monkeypatch.setitem(SUPPORT_CALLBACK, "test", Service)
    return seen


def result(reports, capsys, status):
    return SimpleNamespace(
        status=status,
        text="".join(capsys.readouterr()),
        reports=reports.train,
        losses=[report["train_loss"] for report in reports.train],
        validations={report["iteration"]: report["val_loss"] for report in reports.valid},
    )


@pytest.fixture
def ours(reports, capsys):
    def run(*words, status=0, config=("-c", "config.yaml", "--report-to", "test")):
        outcome = result(reports, capsys, main(["lora", *config, *map(str, words)]))
        assert outcome.status == status, outcome.text
        return outcome

    return run


@pytest.fixture
def theirs(reports, capsys, monkeypatch):
    def run():
        words = ["-c", "config.yaml", "--report-to", "test", "--adapter-path", "theirs"]
        monkeypatch.setattr(sys, "argv", ["mlx_lm.lora", *words])
        return result(reports, capsys, mlx_lm.lora.main())

    return run
