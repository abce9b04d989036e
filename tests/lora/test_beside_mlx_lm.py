import functools
import math
import sys

import mlx.core as mx
import mlx.optimizers
import mlx_lm.fuse
import numpy as np
import pytest
from mlx_lm import generate, load

import mlx_backend
from tests.lora import tiny
from tests.lora.files import adapters

DROPOUT = {"rank": 4, "scale": 10.0, "dropout": 0.2}
SCHEDULE = {"name": "cosine_decay", "warmup": 3, "warmup_init": 1e-5, "arguments": [1e-3, 20, 1e-6]}
UNCHANGED = {
    "defaults": {},
    "dropout and accumulation": {"lora_parameters": DROPOUT, "grad_accumulation_steps": 3},
    "dora": {"fine_tune_type": "dora", "mask_prompt": True, "seed": 7},
    "full": {"fine_tune_type": "full", "num_layers": 1, "grad_checkpoint": True},
    "adamw": {
        "optimizer": "adamw",
        "optimizer_config": {"adamw": {"betas": [0.8, 0.9], "weight_decay": 0.5}},
        "lr_schedule": SCHEDULE,
        "lora_parameters": DROPOUT | {"keys": ["self_attn.q_proj", "lm_head"]},
    },
    "sgd": {"optimizer": "sgd", "optimizer_config": {"sgd": {"momentum": 0.9}}, "num_layers": -1},
    "muon": {"optimizer": "muon", "fine_tune_type": "full"},
    "adafactor": {"optimizer": "adafactor"},
}


@pytest.mark.parametrize("changes", UNCHANGED.values(), ids=UNCHANGED)
def test_an_unchanged_file_gives_the_same_losses_and_adapters(changes, config, ours, theirs):
    config(iters=18, **changes)  # that is two and a half passes over the data
    expected, found = theirs(), ours()
    assert len(found.losses) == 18 and min(found.losses) < found.losses[0]
    assert found.losses == pytest.approx(expected.losses, abs=1e-4)
    assert found.validations == pytest.approx(expected.validations, abs=1e-4)
    assert adapters().keys() == adapters("theirs").keys()
    for name, weights in adapters("theirs").items():
        np.testing.assert_allclose(adapters()[name], weights, atol=1e-3)


def test_a_quantized_model_trains_alike(tmp_path, config, ours, theirs):
    config(model=str(tiny.write_model(tmp_path / "small", quantized=True)))
    assert ours().losses == pytest.approx(theirs().losses, abs=1e-4)
    assert "quantized weights" in ours("--fine-tune-type", "full", "--overwrite", status=2).text


@pytest.mark.parametrize("kind", ["lora", "dora", "full"])
def test_mlx_lm_generates_from_the_adapters_and_fuses_them(kind, model, ours, monkeypatch):
    line = ours("--fine-tune-type", kind, "--learning-rate", 3e-3, "--test").text.splitlines()[-1]
    monkeypatch.setattr(sys, "argv", ["fuse", "--model", str(model), "--save-path", "fused"])
    mlx_lm.fuse.main()
    models = load(model), load(model, adapter_path="adapters"), load("fused")
    base, tuned, fused = (generate(*own, "abc:", max_tokens=8) for own in models)
    assert base != tuned == fused
    words = "--model", "fused", "--data", "data", "--test", "--adapter-path", "", "--batch-size", 2
    assert line.startswith("Test loss") and line in ours(*words, config=()).text


def test_a_poisoned_batch_ruins_mlx_lm_and_costs_us_one_step(tmp_path, config, ours, theirs):
    poison = [{"prompt": "a" * 40, "completion": "b"}] * 2
    tiny.write_data(
        tmp_path / "data", train=tiny.examples(18) + poison, valid=tiny.examples(2) + poison
    )
    config(mask_prompt=True, max_seq_length=33, iters=10)
    ruined, found = theirs(), ours()
    assert math.isnan(ruined.losses[-1]) and np.isnan(adapters("theirs").popitem()[1]).all()
    assert sum(map(math.isnan, found.losses)) == 1 == found.reports[-1]["skipped_steps"]
    assert found.validations[9] < found.validations[0]
    assert "nothing to learn from" in found.text and "9 steps taken, and 1 skipped" in found.text
    assert all(np.isfinite(weights).all() for weights in adapters().values())


def test_under_accumulation_it_costs_a_step_only_if_no_batch_is_left(tmp_path, config, ours):
    poison = [{"prompt": "a" * 40, "completion": "b"}] * 2
    config(mask_prompt=True, max_seq_length=33, grad_accumulation_steps=4)
    tiny.write_data(tmp_path / "data", train=tiny.examples(6) + poison)
    assert "2 steps taken, and 0 skipped" in ours().text
    tiny.write_data(tmp_path / "data", train=poison)
    assert "every one of its steps was skipped" in ours("--overwrite", status=1).text


def test_small_updates_of_16_bit_weights_add_up(tmp_path, config, ours, theirs):
    half = tiny.write_model(tmp_path / "half", mx.bfloat16)
    config(model=str(half), fine_tune_type="full", iters=30, learning_rate=1e-4)
    theirs(), ours()
    norm = "model.layers.1.post_attention_layernorm.weight"
    assert (adapters("theirs")[norm] == 1).all() and (adapters()[norm] != 1).mean() > 0.5


def test_mlx_lms_function_takes_our_optimizers_too(config, theirs, monkeypatch):
    expected = theirs().losses
    monkeypatch.setattr(mlx.optimizers, "Adam", functools.partial(mlx_backend.Adam.like, "mlx"))
    assert theirs().losses == pytest.approx(expected, abs=1e-4)


def test_testing_after_training_and_alone_agree(config, ours, theirs):
    config(test=True, test_batches=-1)
    (line,) = (line for line in theirs().text.splitlines() if line.startswith("Test loss"))
    assert line in ours().text
    config(test=True, train=False)
    assert line in ours().text and line not in ours("--adapter-path", "").text
