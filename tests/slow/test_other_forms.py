"""The golden cases inside a compiled step, as a plain graph, and in the simulator of Metal."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("options", "kernels", "words"),
    [
        (["--thorough"], "", "(compiled)"),
        ([], "graph", "MLX's graph"),
        (["--device", "metal-simulator"], "", "a simulation"),
    ],
    ids=["compiled", "graph", "simulator"],
)
def test_the_check_passes(options, kernels, words):
    command = [sys.executable, "-m", "conformance", "check", *options]
    environment = os.environ | {"REFOPT_KERNELS": kernels}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert words in result.stdout and " 0 failed" in result.stdout
