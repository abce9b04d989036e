"""`refopt lora`, which belongs to the backend. This only hands its arguments over."""

import argparse
from importlib.util import find_spec

from rich.console import Console

from conformance.targets.target import CannotRunError


def run(arguments: argparse.Namespace, console: Console) -> int:
    """Fine-tune, or say what to install."""
    if not find_spec("mlx"):
        raise CannotRunError("it needs MLX, which runs on Apple silicon and on Linux")
    if not find_spec("mlx_lm"):
        raise CannotRunError(
            "it needs mlx-lm. Install the extra refopt[lora]: in a clone, pip install '.[lora]'"
        )
    from mlx_backend.lora.command import main

    return main(arguments.words)
