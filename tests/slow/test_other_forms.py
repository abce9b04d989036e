"""The golden cases with every graph fused: inside a compiled step, and as a plain graph."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("options", "kernels", "words"),
    [
        (["--thorough"], "", "(compiled)"),
        (["--thorough"], "graph", "MLX's graph"),
    ],
    ids=["compiled", "graph"],
)
def test_the_check_passes(options, kernels, words):
    command = [sys.executable, "-m", "conformance", "check", *options]
    environment = os.environ | {"REFOPT_KERNELS": kernels}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert words in result.stdout and " 0 failed" in result.stdout
