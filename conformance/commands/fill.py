"""`refopt fill`"""

from argparse import Namespace

from rich.console import Console

from conformance import cases, golden
from conformance.case import SPEC_VERSION
from conformance.commands.check import with_progress


def run(arguments: Namespace, console: Console) -> int:
    recipes, directory = cases.recipes(), arguments.directory or golden.GOLDEN
    changed = golden.fill(with_progress(recipes, "Filling"), directory)
    console.print(
        f"{len(recipes)} cases of spec version {SPEC_VERSION} in {directory}; "
        f"{len(changed)} are new or changed"
    )
    return 0
