"""`refopt export`"""

import shutil
from argparse import Namespace

from rich.console import Console

from conformance.checking import runner
from conformance.commands.shared import with_progress
from conformance.suite import records
from conformance.suite.tolerances import restated
from refopt.validation import choose


def run(arguments: Namespace, console: Console) -> int:
    cases = runner.select(arguments.cases, arguments.dtype)
    like = arguments.like and choose("dialect", arguments.like, runner.dialects())
    if not cases:
        raise ValueError("no case fits the selection")
    if arguments.directory.resolve() == records.GOLDEN.resolve():
        raise ValueError("that folder holds the golden records themselves")
    if like:
        cases = [
            restated(case, like) for case in with_progress(cases, "Restating") if not case.pinned
        ]
    written = records.write(cases, arguments.directory, like)
    shutil.copy(records.GOLDEN.parent / "schema.cddl", arguments.directory)
    console.print(
        f"{len(cases)} cases in {len(written)} files, and schema.cddl, in {arguments.directory}"
    )
    return 0
