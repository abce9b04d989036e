"""The product as a user has it: installed, and used from another folder."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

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
optimizer.save(7)  # type: ignore[arg-type]
"""


def test_the_whole_check_passes(tmp_path):
    subprocess.run([REFOPT, "check", "--json", "report"], cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "report").read_text())["passed"] > 800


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
