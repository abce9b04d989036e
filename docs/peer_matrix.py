"""Checks other libraries and rewrites their rows in peers.md.

`python -m docs.peer_matrix [NAME ...]` needs the libraries of `tox -e world`.
"""

import argparse
import re
import shlex
from collections import Counter
from contextlib import closing
from importlib.metadata import version

from conformance.checking import runner
from conformance.protocol.judge import Result
from conformance.targets import open_targets
from conformance.targets.process import ProcessTarget
from conformance.targets.target import Target
from docs.generate import DOCS, table
from refopt.validation import choose

ADAPTERS = DOCS.parent / "examples" / "peers"
# By the name of its declaration file: the built-in target, if there is one, and the distribution.
PEERS = {
    "torch": ("torch", "torch"),
    "optax": ("optax", "optax"),
    "keras": ("keras", "keras"),
    "mlx_optimizers": ("mlx.optimizers", "mlx"),
    "geoopt": ("geoopt", "geoopt"),
    "timm": (None, "timm"),
    "transformers": (None, "transformers"),
    "mlx_lm": (None, "mlx-lm"),
    "torchao": (None, "torchao"),
    "pytorch_optimizer": (None, "pytorch-optimizer"),
    "optimi": (None, "torch-optimi"),
    "heavyball": (None, "heavyball"),
    "tinygrad": (None, "tinygrad"),
    "tfjs": (None, None),
}
HEADER = ["Library", "Version", "Subjects", "Passed", "Failed", "Unsupported"]
MATRIX = re.compile(r"(?s)(?<=<!-- matrix -->\n).*?(?=<!-- end -->)")


def targets_of(peer: str) -> list[Target]:
    """A library's targets, under its declaration."""
    if peer == "tfjs":
        command = shlex.join(["node", str(ADAPTERS / "tfjs" / "adapter.mjs")])
        targets: list[Target] = [ProcessTarget(command, timeout=120)]
    else:
        targets = open_targets(PEERS[peer][0] or f"{ADAPTERS / peer}_adapter.py:target")
    for target in targets:
        target.declare(ADAPTERS / f"{peer}.toml")
    return targets


def results_of(target: Target) -> list[Result]:
    """The verdicts on the cases of the subjects that a target has."""
    with closing(target):
        return runner.check(target, [c for c in runner.select() if c.subject in target.supports])


def write_row(peer: str, target: Target, results: list[Result]) -> None:
    """Replace a target's row in the page, or add it."""
    distribution, counts = PEERS[peer][1], Counter(result.status for result in results)
    row = [
        target.name,
        version(distribution) if distribution else target.version.split()[-1],
        ", ".join(sorted({r.case.subject for r in results if r.status != "unsupported"})),
        *(str(counts[status]) for status in ("passed", "failed", "unsupported")),
    ]
    page = DOCS / "peers.md"
    text = page.read_text(encoding="utf-8")
    old = [line.strip("| ").split(" | ") for line in MATRIX.findall(text)[0].splitlines()[2:]]
    rows = {cells[0]: cells for cells in [*old, row]}
    page.write_text(MATRIX.sub(table(HEADER, [*rows.values()]) + "\n", text), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", metavar="NAME", help=", ".join(PEERS))
    chosen = [choose("library", name, PEERS) for name in parser.parse_args().peers]
    for peer in chosen or PEERS:
        for target in targets_of(peer):
            write_row(peer, target, results_of(target))
