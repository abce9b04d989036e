import json
import re
import subprocess
import sys

import pytest

from examples.compare_rules import RATES


def run(module, *words):
    return subprocess.run(
        [sys.executable, "-m", module, *map(str, words)],
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    ).stdout


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern, text)]


def test_principal_components_are_the_singular_vectors():
    distances = numbers(r"distance (\S+)", run("examples.principal_components"))
    assert len(distances) == 4 and max(distances) < 1e-3


@pytest.mark.parametrize("manifold", ["ball", "lorentz"])
def test_the_mammals_are_reconstructed(manifold):
    [precision] = numbers(r"MAP (\S+),", run("examples.embed_hierarchy", "--manifold", manifold))
    assert precision > 0.95


@pytest.mark.parametrize(
    "words",
    [["examples.embed_hierarchy", "--dim", 2, "--epochs", 3], ["examples.learn_fft", "--steps", 9]],
)
def test_pictures(tmp_path, words):
    run(*words, "--plot", tmp_path / "picture.png")
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


def test_16_bit_training_keeps_up_with_float32():
    setups = ["float32", "bfloat16", "bfloat16-state", "int8-state"]
    wide, *narrow = numbers(
        r"loss (\S+)", run("examples.train_transformer", "--steps", 100, "--setups", *setups)
    )
    assert wide < 3 and narrow == pytest.approx([wide] * 3, rel=0.01)


@pytest.mark.parametrize("rule", RATES)
def test_every_compared_rule_learns(rule):
    steps = 200 if rule == "Prodigy" else 60  # it takes a while to find its rate
    losses = numbers(
        r"loss (\S+)", run("examples.compare_rules", "--rules", rule, "--steps", steps)
    )
    assert len(losses) == 3 and min(losses) < 3.2


def test_the_benchmark_runs(tmp_path):
    rows = [
        ", ten",
        "(1180, 5)",
        "N = 64",
        "decode",
        "1,000 tensors",
        "of 100,000",
        "27 random",
        "accumulate tiny",
    ]
    run("benchmarks", "--peers", "--seconds", 0, "--out", tmp_path, "-k", *rows)
    results = json.loads((tmp_path / "benchmark.json").read_text())
    assert (
        len({row["suite"] for row in results["rows"]}) == 8
        and (tmp_path / "benchmark.png").exists()
    )


@pytest.mark.parametrize("model", ["ball", "lorentz"])
def test_the_hyperbolic_classifier_learns_the_digits_and_its_curvature(model):
    printed = run("examples.classify_digits", "--model", model, "--dim", 4, "--epochs", 10)
    assert numbers(r"accuracy (\S+),", printed)[-1] > 0.9
    assert abs(numbers(r"curvature (\S+)", printed)[-1] + 1) > 0.1
