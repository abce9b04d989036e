import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import refopt
from mlx_backend.lora.folder import Folder
from tests.lora import tiny
from tests.lora.files import adapters, contents, numbered

HARD = {
    "lora_parameters": {"rank": 4, "scale": 10.0, "dropout": 0.2},
    "grad_accumulation_steps": 3,
    "lr_schedule": {"name": "cosine_decay", "warmup": 3, "arguments": [1e-3, 200]},
    "optimizer_config": {"adam": {"ema": 0.5, "max_grad_norm": 1.0}},
}
COMMAND = [Path(sys.executable).with_name("refopt"), "lora", "-c", "config.yaml"]


def test_five_kills_change_no_bit(config, ours):
    config(iters=400, save_every=7, **HARD)
    ours("--adapter-path", "whole")
    rng, reached = random.Random(0), []
    for _ in range(5):
        with subprocess.Popen([*COMMAND, "--resume"], stdout=subprocess.PIPE, text=True) as process:
            reports = (line for line in process.stdout if line[:10].strip().isdigit())
            for _ in range(rng.randint(5, 50)):
                next(reports)
            time.sleep(rng.uniform(0, 0.03))
            process.kill()
        reached.append(max(Folder("adapters").iterations("checkpoint.cbor"), default=0))
    assert 0 < reached[-1] < 400 and any(iteration % 3 for iteration in reached)
    subprocess.run([*COMMAND, "--resume"], check=True, capture_output=True)
    found, expected = contents(), contents("whole")
    del found["adapter_config.json"], expected["adapter_config.json"]
    assert found == expected


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_first(stop, config, ours, reports):
    config(iters=16, save_every=100, **HARD)
    whole, before = ours("--adapter-path", "whole"), signal.signal(stop, signal.SIG_DFL)
    reports.after = lambda iteration: iteration == 7 and os.kill(os.getpid(), stop)
    assert "--resume" in ours(status=128 + stop).text and numbered() == ["7_checkpoint"]
    assert signal.signal(stop, before) == signal.SIG_DFL
    assert ours("--resume").losses == whole.losses[7:]
    np.testing.assert_equal(adapters(), adapters("whole"))


@pytest.mark.parametrize(
    "changes",
    [HARD, {"optimizer": "prodigy"}, {"optimizer": "soap"}, {"fine_tune_type": "full"}],
    ids=["accumulating", "prodigy", "soap", "full"],
)
def test_a_finished_run_goes_on_without_its_flags(changes, config, ours):
    config(iters=17, **changes)
    ours("--adapter-path", "whole", "--learning-rate", 2e-3)
    ours("--iters", 7, "--learning-rate", 2e-3)
    Path("config.yaml").unlink()
    assert "iters changes from 7 to 17" in ours("--resume", "--iters", 17, config=()).text
    np.testing.assert_equal(adapters(), adapters("whole"))
    assert numbered() == numbered("whole")
    assert "17 already" in ours("--resume", "--iters", 9, status=2, config=()).text


def test_a_kill_at_any_point_of_a_save_is_mended(config, ours, monkeypatch):
    ours("--adapter-path", "whole")
    replace = Path.replace
    for last in range(8):  # two saves of four files each
        renames = iter(range(last))
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(
                Path, "replace", lambda *a: replace(*a) if next(renames, -1) >= 0 else sys.exit()
            )
            ours("--adapter-path", f"run{last}")
        ours("--adapter-path", f"run{last}", "--resume")
        np.testing.assert_equal(adapters(f"run{last}"), adapters("whole"))
        assert numbered(f"run{last}") == numbered("whole")


def test_an_edited_file_takes_effect_even_over_an_earlier_flag(config, ours):
    config(optimizer_config={"adam": {"eps": 0.5}})
    ours("--learning-rate", 2e-3)
    config(iters=9, learning_rate=5e-4)
    assert ours("--resume").reports[0]["learning_rate"] == pytest.approx(5e-4)
    assert refopt.load("adapters/0000009_checkpoint.cbor").optimizer.rule.eps == 1e-8


def test_what_would_make_a_resumed_run_wrong_is_refused(tmp_path, model, ours):
    ours()
    before, other = contents(), tiny.write_model(tmp_path / "other", seed=1)
    for flags, cause in [
        (["--batch-size", 1], "batch_size was 2, and is now 1"),
        (["--grad-accumulation-steps", 2], "grad_accumulation_steps"),
        (["--optimizer", "sgd"], "optimizer was adam"),
        (["--model", other], "the model's checksum"),
        (["--data", tiny.write_data(tmp_path / "more", train=tiny.examples(15))], "number of"),
        (["--overwrite"], "not both"),
    ]:
        assert cause in ours("--resume", "--iters", 9, *flags, status=2).text
    assert contents() == before
    edited = tiny.write_data(tmp_path / "moved", train=tiny.examples(14, 5))
    assert "have been edited" in ours("--resume", "--iters", 9, "--data", edited).text


def test_a_damaged_checkpoint_is_named(ours):
    ours()
    path = Path("adapters/0000008_checkpoint.cbor")
    path.write_bytes(path.read_bytes()[:-9])
    assert f"{path} is no whole checkpoint" in ours("--resume", status=2).text
    assert "no run to resume" in ours("--resume", "--adapter-path", "x", status=2, config=()).text


def test_a_folder_cannot_grant_trust_in_remote_code(ours):
    ours("--trust-remote-code")
    ours("--resume", "--iters", 9, config=())
    assert json.loads(contents()["adapter_config.json"])["trust_remote_code"] is False


def test_a_new_run_replaces_an_old_one_only_when_told(ours, theirs):
    ours(), theirs()
    before = contents(), contents("theirs")
    assert "Pass --resume" in ours(status=2).text
    for flags in ([], ["--resume"]):
        assert "no checkpoint to resume" in ours("--adapter-path", "theirs", *flags, status=2).text
    ours("--overwrite", "--num-layers", 9, status=2)
    ours("--overwrite", "--report-to", "nobody", status=2)
    assert (contents(), contents("theirs")) == before
    Path("adapters/notes.txt").write_text("mine")
    ours("--overwrite", "--iters", 5)
    assert numbered() == ["4_adapters", "5_checkpoint"] and contents()["notes.txt"] == b"mine"


def test_two_runs_cannot_share_a_folder(ours):
    with Folder("adapters").locked():
        assert "another run is using" in ours(status=2).text


def test_a_run_starts_from_earlier_weights(ours):
    first = ours()
    start = "--resume-adapter-file", "adapters/0000008_adapters.safetensors"
    assert "which it starts from" in ours(*start, "--overwrite", status=2).text
    assert "does not train" in ours(*start, "--adapter-path", "b", "--num-layers", 1, status=2).text
    assert ours(*start, "--adapter-path", "b", "--iters", 1).losses[0] < first.losses[0] - 0.1


@pytest.mark.parametrize("iters", [3, 8])
def test_a_resumed_run_that_diverges_keeps_what_it_was_resumed_from(iters, ours):
    ours("--iters", iters)
    before = contents()
    assert (
        f"iteration {iters}." in ours("--resume", "--iters", 13, "--max-loss", 0.5, status=1).text
    )
    assert contents() | {"adapter_config.json": 0} == before | {"adapter_config.json": 0}


def test_an_example_that_the_template_refuses_stops_a_run_without_loss(tmp_path, config, ours):
    picky = tiny.write_model(tmp_path / "picky")
    refusal = "{% if messages[0].content == 'no' %}{{ raise_exception('no') }}{% endif %}"
    (picky / "chat_template.jinja").write_text(refusal + tiny.TEMPLATE)
    config(model=str(picky), batch_size=1, iters=30, save_every=100)
    rows = tiny.examples(30)
    tiny.write_data(tmp_path / "data", train=[{"prompt": "no", "completion": "b"}, *rows[1:]])
    stopped = ours(status=2)
    assert "example 1 of the train set" in stopped.text and len(stopped.losses) > 8
    tiny.write_data(tmp_path / "data", train=rows)
    assert len(ours("--resume").losses) == 30 - len(stopped.losses)


def test_a_diverged_run_stops_and_keeps_its_last_good_checkpoint(config, ours):
    jump = {"name": "exponential_decay", "arguments": [1e-9, 4.0]}
    head = {"optimizer": "sgd", "lora_parameters": {"keys": ["lm_head"]}}
    config(iters=100, lr_schedule=jump, **head)
    text = ours(status=1).text
    kept = Folder("adapters").iterations("checkpoint.cbor")
    assert "has diverged" in text and f"from iteration {kept[0]}" in text and len(kept) == 1
    assert max(Folder("adapters").iterations("adapters.safetensors")) == kept[0] > 4
    np.testing.assert_equal(adapters(), adapters(name=f"{kept[0]:07d}_adapters.safetensors"))
    config(iters=30, **head)
    assert max(ours("--resume").losses) < 5


def test_max_loss_replaces_the_measured_ceiling(config, ours):
    assert "max_loss is 1." in ours("--max-loss", 1, status=1).text
    config(lora_parameters={"keys": ["lm_head"]}, learning_rate=30.0, max_loss="inf")
    assert min(ours().losses[1:]) > 10


@pytest.mark.parametrize(("rate", "iters"), [(30.0, 2), (30.0, 99), (1e30, 8)])
def test_a_run_that_diverges_at_once_leaves_no_adapters(rate, iters, config, ours):
    config(lora_parameters={"keys": ["lm_head"]}, learning_rate=rate, iters=iters)
    assert "No good checkpoint" in ours(status=1).text and contents().keys() <= {
        "adapter_config.json"
    }
    ours("--learning-rate", 1e-3, "--iters", 2)


def test_two_ranks_stop_and_resume_together(config):
    config(**HARD)
    launch = [Path(sys.executable).with_name("mlx.launch"), "-n", "2", "--", *COMMAND]
    for flags in (["--adapter-path", "whole"], ["--iters", "5"], ["--resume", "--iters", "8"]):
        subprocess.run([*launch, *flags], check=True, stdin=subprocess.DEVNULL, timeout=300)
    np.testing.assert_equal(adapters(), adapters("whole"))
    assert numbered() == ["4_adapters", "8_adapters", "8_checkpoint"]
