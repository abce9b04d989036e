"""`refopt lora` beside `mlx_lm.lora` on SmolLM2-135M, each in a process of its own."""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).parent.parent / "examples" / "lora"
THEIRS, OURS = "mlx_lm.lora", "refopt lora"
Reports = list[dict[str, Any]]


def in_float32(folder: Path) -> str:
    """The path of a float32 copy of the model."""
    from mlx_lm import convert

    convert(MODEL, str(folder / "float32"), dtype="float32")
    return str(folder / "float32")


def _train(command: str, config: dict[str, Any]) -> Reports:
    import mlx_lm.lora
    from mlx_lm.tuner.callbacks import SUPPORT_CALLBACK, TrainingCallback

    from mlx_backend.lora.command import main

    reports: Reports = []
    callback = TrainingCallback()
    callback.on_train_loss_report = lambda own: reports.append(own | {"at": time.perf_counter()})
    SUPPORT_CALLBACK["benchmark"] = lambda **_: callback
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        usual = {"train": True, "data": str(DATA), "val_batches": 0, "steps_per_report": 1}
        own = {"adapter_path": f"{folder}/adapters", "report_to": "benchmark"}
        (path := Path(folder, "config.yaml")).write_text(yaml.safe_dump(usual | own | config))
        sys.argv[1:] = ["-c", str(path)]
        mlx_lm.lora.main() if command == THEIRS else main(sys.argv[1:])
    return reports


def reports_of(command: str, config: dict[str, Any]) -> Reports:
    """What the command reports of each iteration."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_train, command, config).result()


def main() -> None:
    from tabulate import tabulate

    parser = argparse.ArgumentParser(prog="python -m benchmarks.lora", description=__doc__)
    parser.add_argument("kind", choices=["lora", "full"], help="in float32; or in bfloat16")
    parser.add_argument("--iters", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--num-layers", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=1, help="turns for each command")
    config = vars(parser.parse_args())
    kind, rounds, rows = config.pop("kind"), config.pop("rounds"), []
    with tempfile.TemporaryDirectory() as folder:
        config |= {"fine_tune_type": kind}
        config["model"] = MODEL if kind == "full" else in_float32(Path(folder))
        runs: list[tuple[str, dict[str, Any]]] = [(THEIRS, {}), (OURS, {})]
        runs += [(OURS, {"state_dtype": "int8"})] if kind == "full" else []
        expected = None
        for command, own in runs * rounds:
            reports = reports_of(command, config | {"optimizer_config": {"adam": own}})
            losses = [report["train_loss"] for report in reports]
            expected = expected or losses
            rows.append(
                {
                    "command": f"{command} {own or ''}",
                    "last 5 losses": statistics.fmean(losses[-5:]),
                    "largest difference": max(
                        abs(a - b) for a, b in zip(losses, expected, strict=True)
                    ),
                    "s per step": statistics.median(
                        b["at"] - a["at"] for a, b in pairwise(reports)
                    ),
                    "peak GB": reports[-1]["peak_memory"],
                }
            )
    print(tabulate(rows, "keys", floatfmt=".4g"))


if __name__ == "__main__":
    main()
