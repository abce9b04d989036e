import re

import pytest

from tests.slow.test_examples import run


def finetune(folder, steps, *words):
    text = run("examples.finetune_lora", "--out", folder, "--steps", steps, "--layers", 2, *words)
    return [
        float(number)
        for number in re.search(r"loss (\S+) to (\S+); .* compiled (\d+)", text).groups()
    ]


def test_a_plain_update_trains_alike_on_generated_kernels(tmp_path, monkeypatch):
    compiled = finetune(tmp_path / "compiled", 8)
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
    text = run("examples.finetune_lora", "--out", tmp_path / "plain", "--steps", 8, "--layers", 2)
    assert "kernels: graph" not in text and compiled[1] < compiled[0]
    assert float(re.search(r"loss \S+ to (\S+);", text)[1]) == pytest.approx(compiled[1], abs=1e-3)


def test_mlx_lm_trains_resumes_and_compiles_no_more_often(tmp_path):
    first, last, traces = finetune(tmp_path / "whole", 12)
    assert last < first and traces <= finetune(tmp_path / "mlx", 12, "--mlx")[2]
    finetune(tmp_path / "parts", 8)
    finetune(tmp_path / "parts", 12)
    assert (tmp_path / "parts/run.cbor").read_bytes() == (tmp_path / "whole/run.cbor").read_bytes()
