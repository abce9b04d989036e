"""`refopt export`"""

import shutil
from argparse import Namespace

from rich.console import Console

from conformance.checking import runner
from conformance.commands.shared import declared_in, with_progress
from conformance.protocol.case import Case
from conformance.protocol.declaration import Declaration
from conformance.protocol.declaring import OTHERS
from conformance.suite import records
from conformance.suite.restating import restated, too_loose
from conformance.targets.target import Target


def run(arguments: Namespace, console: Console) -> int:
    consumer = Target()
    consumer.name = "a program that reads exported cases"
    for source in declared_in(arguments):
        consumer.declare(source)
    if arguments.directory.resolve() == records.GOLDEN.resolve():
        raise ValueError("that folder holds the golden records themselves")
    selected = runner.cases_for(consumer, runner.select(arguments.cases, arguments.dtype))
    cases = []
    for case in with_progress(selected, "Restating"):
        try:
            cases.append(_exported(case, consumer.declaration_for(case)))
        except ValueError as error:
            console.print(f"{case.id} is left out: {error}")
    if not cases:
        raise ValueError("no case fits the selection")
    written = records.write(cases, arguments.directory, consumer.declaration(OTHERS).like)
    shutil.copy(records.GOLDEN.parent / "schema.cddl", arguments.directory)
    console.print(
        f"{len(cases)} cases in {len(written)} files, and schema.cddl, in {arguments.directory}"
    )
    return 0


def _exported(case: Case, declaration: Declaration) -> Case:
    case = restated(case, declaration)
    if reason := too_loose(case, declaration):
        raise ValueError(reason)
    return case
