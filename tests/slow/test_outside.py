"""The product as a user has it: installed, and used from another folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pages import ROOT

REFOPT = Path(sys.executable).with_name("refopt")
SCRIPT = """
import mlx.core as mx, numpy as np, mlx_backend as optim, refopt

rule, x = refopt.Adam.like("keras", learning_rate=1e-3), np.ones(3)
x, state = rule.step(x, x, rule.init(x))
count: int = state.step + state.exp_avg.size
optimizer: optim.AdamW = optim.AdamW.like("mlx", 1e-3, max_grad_norm=1.0)
optimizer.learning_rate = 0.5
norm: mx.array = optimizer.grad_norm + optim.PoincareBall().distance(mx.zeros(2), mx.zeros(2))
state.exp_avgg  # type: ignore[attr-defined]
optim.AdamW(optim.cosine_decay(0.1, 9), (0.9, mx.array(0.99)), groups=[optim.Group("*.bias")])
optim.AdamW(0.1, weight_decai=0.1)  # type: ignore[call-arg]
optim.SGD(0.1, state_dtype="int4")  # type: ignore[arg-type]
optimizer.save(7)  # type: ignore[arg-type]
"""


@pytest.mark.parametrize(
    ("words", "says", "passes"),
    [
        ([], "generated kernels", 1100),
        (["--device", "metal-simulator"], "a simulation", 550),
    ],
)
def test_the_whole_check_passes(tmp_path, words, says, passes):
    command, env = [REFOPT, "check", "--json", "report", *words], {"REFOPT_KERNELS": ""}
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | env, text=True)
    assert says in printed and "generated kernels" in printed
    assert json.loads((tmp_path / "report").read_text())["passed"] > passes


def test_a_users_script_type_checks(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "-c", SCRIPT], cwd=tmp_path, check=True
    )


def test_the_javascript_adapter_passes(tmp_path):
    shutil.copytree(
        ROOT / "examples/javascript",
        tmp_path,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("node_modules"),
    )
    subprocess.run(["npm", "ci", "--no-audit", "--no-fund"], cwd=tmp_path, check=True)
    subprocess.run(
        [REFOPT, "check", "--exec", "node adapter.mjs", "--json", "report"],
        cwd=tmp_path,
        check=True,
    )
    results = json.loads((tmp_path / "report").read_text())["results"]
    passed = [result["subject"] for result in results if result["status"] == "passed"]
    assert min(passed.count(rule) for rule in ("SGD", "RMSprop", "Adam")) > 15
