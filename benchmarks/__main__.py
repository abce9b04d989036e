"""Runs every contender in turn on MLX's default device, and writes tables, JSON and a plot."""

import argparse
import dataclasses
import importlib.metadata
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx

from benchmarks import accumulation, checkpoints, euclidean, geometry, report
from benchmarks.timing import Comparison, measure
from benchmarks.workloads import workloads

OTHER_SUITES = {
    "sparse": geometry.sparse,
    "twiddles": geometry.twiddles,
    "rotary": geometry.rotary,
    "checkpoints": checkpoints.checkpoints,
}
SUITES = ["rules", "narrow", "subsets", "accumulation", "manifolds", *OTHER_SUITES]
PEERS = ["torch", "optax", "geoopt"]
VARIANTS = list(itertools.product(["float32", "bfloat16"], [False, True]))


def rules(arguments: argparse.Namespace) -> Iterator[Comparison]:
    """AdamW in every variant and the other rules in one, or with --full every rule in all."""
    for (name, shapes), rule, variant in itertools.product(
        workloads(arguments.seed).items(), euclidean.COMPARED, VARIANTS
    ):
        usual = name in ("large", "small", "tiny", "lora")
        if rule in euclidean.ELEMENTWISE:
            wanted = usual or name == "ten" or (rule == "AdamW" and name != "matrices")
        else:
            wanted = name in ("matrices", "lora", "small")
        varied = arguments.full or (rule == "AdamW" and usual)
        if wanted and (varied or variant == VARIANTS[0]):
            # XLA takes minutes to compile a step of 5,000 tensors.
            peers = set(arguments.peers) - ({"optax"} if len(shapes) > 1000 else set())
            yield euclidean.comparison(name, euclidean.Job(rule, tuple(shapes), *variant), peers)


def comparisons(arguments: argparse.Namespace) -> Iterator[Comparison]:
    shapes, peers = workloads(arguments.seed), set(arguments.peers)
    for suite in arguments.suites:
        if suite == "rules":
            yield from rules(arguments)
        elif suite == "narrow":
            yield euclidean.narrow_state("large", tuple(shapes["large"]))
        elif suite == "subsets":
            yield euclidean.layer_drop(tuple(shapes["lora"]), arguments.seed)
        elif suite == "accumulation":
            yield from accumulation.accumulation(shapes)
        elif suite == "manifolds":
            yield from geometry.manifolds(peers, arguments.seed)
        else:
            yield from OTHER_SUITES[suite](peers)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="other libraries")
    parser.add_argument("-k", nargs="+", default=[""], metavar="TEXT", help="only rows named so")
    parser.add_argument("--full", action="store_true", help="every rule in every variant")
    parser.add_argument("--seed", type=int, default=0, help="for the random shapes")
    parser.add_argument("--seconds", type=float, default=0.15, help="for a contender's round")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for results")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    versions = {name: importlib.metadata.version(name) for name in ["mlx", *arguments.peers]}
    device = f"{mx.default_device().type.name}: {mx.device_info()['device_name']}"
    setup = {"device": device, "cores": os.cpu_count(), "preloaded": os.environ.get("LD_PRELOAD")}
    setup["seed"] = arguments.seed
    print(setup | versions, end="\n\n")
    arguments.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for comparison in comparisons(arguments):
        if any(text in comparison.name for text in arguments.k):
            measured = measure(comparison, arguments.seconds, arguments.rounds)
            timings = {name: dataclasses.asdict(timing) for name, timing in measured.items()}
            rows.append(comparison._asdict() | {"timings": timings})
            del rows[-1]["contenders"]
            print(report.details(rows[-1]), end="\n\n", flush=True)
            results = setup | {"versions": versions, "rows": rows}
            (arguments.out / "benchmark.json").write_text(json.dumps(results, indent=1))
    tables = [report.summary(rows), *map(report.details, rows)]
    (arguments.out / "benchmark.md").write_text("\n\n".join(tables) + "\n", encoding="utf-8")
    report.plot(rows, device, arguments.out / "benchmark.png")


if __name__ == "__main__":
    main()
