"""`refopt fill`"""

from argparse import Namespace

from rich.console import Console

from conformance import cases
from conformance.commands.shared import with_progress
from conformance.protocol.case import SPEC_VERSION
from conformance.suite import records


def run(arguments: Namespace, console: Console) -> int:
    recipes, directory = cases.recipes(), arguments.directory or records.GOLDEN
    changed = records.fill(with_progress(recipes, "Filling"), directory)
    console.print(
        f"{len(recipes)} cases of spec version {SPEC_VERSION} in {directory}; "
        f"{len(changed)} are new or changed"
    )
    return 0
