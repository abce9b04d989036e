import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import refopt
from tests.mlx_backend import rank_edits
from tests.mlx_backend import ranks as job


def launch(ranks, folder, first, last, job=job):
    for stale in folder.glob("rank*.json"):
        stale.unlink()
    launcher = Path(sys.executable).with_name("mlx.launch")
    command = [
        launcher,
        "--backend",
        "ring",
        "-n",
        ranks,
        "--",
        sys.executable,
        "-m",
        job.__name__,
        folder,
        first,
        last,
    ]
    environment = os.environ | {"PYTHONPATH": str(Path.cwd())}
    subprocess.run(
        list(map(str, command)), check=True, timeout=400, env=environment, stdin=subprocess.DEVNULL
    )
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]


def alone(folder, steps):
    for name in job.setups(False):
        for kind in ("replicated", "sharded"):
            job.train(f"{name}-{kind}", job.setups(False)[name], job.network(name), folder, steps)
    job.train_fully_sharded(folder, steps)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    alone(folder := tmp_path_factory.mktemp("alone"), range(20))
    return {path.name: refopt.load(path) for path in folder.glob("*.cbor")}


def assert_same_runs(folder, expected):
    for name, run in expected.items():
        got = refopt.load(folder / name)
        assert (got.state.step, got.slots.keys()) == (19, run.slots.keys())
        for path, x in run.parameters.items():
            # Each rank numbers its own elements for stochastic rounding, so that differs by chance.
            tolerance = 0.04 if name.startswith("int8") else 2e-6
            np.testing.assert_allclose(
                got.parameters[path].astype(float), x.astype(float), atol=tolerance, err_msg=name
            )


@pytest.mark.parametrize("ranks", [2, 3])
def test_twenty_steps_match_one_process(tmp_path, expected, ranks):
    facts = launch(ranks, tmp_path, 0, 20)
    assert_same_runs(tmp_path, expected)
    assert [own.pop("keys")[1] for own in facts] == [[rank, 7] for rank in range(ranks)]
    for own in facts:
        assert "needs it whole" in own.pop("refusal")
        for label, run in own.items():
            assert (run["weights"], run["skipped"]) == (facts[0][label]["weights"], 1)
        averages = [own[f"averages-{kind}"]["evaluated"] for kind in ("sharded", "replicated")]
        assert averages[0] != own["averages-sharded"]["weights"]
        for pair in zip(*averages, strict=True):
            np.testing.assert_allclose(*pair, atol=2e-6)
        for name in job.setups(False):
            assert own[f"{name}-sharded"]["bytes"] / own[f"{name}-replicated"][
                "bytes"
            ] == pytest.approx(1 / ranks, rel=0.1)


def test_a_run_resumes_on_other_numbers_of_ranks(tmp_path, expected):
    alone(tmp_path, range(5))
    launch(3, tmp_path, 5, 10)
    facts = launch(2, tmp_path, 10, 15)
    assert [own["keys"][0] for own in facts] == [[0, 99]] * 2
    alone(tmp_path, range(15, 20))
    assert_same_runs(tmp_path, expected)


def test_edits_of_a_sharded_state_match_those_of_a_whole_one(tmp_path):
    facts = launch(2, tmp_path, 0, 0, rank_edits)
    refusals = [own.pop("refusal") for own in facts]
    assert refusals[0] is None and "rank 0 of 2" in refusals[1]
    for own in facts:
        for name, weights in own.items():
            np.testing.assert_allclose(*map(np.concatenate, weights), atol=1e-6, err_msg=name)
