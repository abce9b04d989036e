"""`refopt show`"""

import difflib
from argparse import Namespace

from rich.console import Console

from conformance.checking import runner
from conformance.checking.experiments import Bench
from conformance.commands.shared import declared_in, recipes_of_own_rules, targets_of
from conformance.protocol.case import Case
from conformance.protocol.judge import Result
from conformance.reports import details
from conformance.reports.terminal import show_sections
from conformance.suite import twins
from conformance.targets.target import Target

SUGGESTIONS = 5


def run(arguments: Namespace, console: Console) -> int:
    if arguments.rules:
        case = twins.filled(_case_named(arguments.case, recipes_of_own_rules(arguments, console)))
    else:
        case = _case_named(arguments.case, runner.select())
    if arguments.target is None and arguments.exec is None:
        if arguments.device or declared_in(arguments):
            raise ValueError("--device, --like and --declare are about a target: add --target")
        show_sections(case.id, details.of_case(case, arguments.full), console)
        return 0
    with targets_of(arguments) as targets:
        results = [_verdict(target, case) for target in targets]
        # A declaration may change the settings, so this is the case as a target got it.
        checked = [result for result in results if result.status != "unsupported"]
        asked = checked[0].case if checked else case
        show_sections(case.id, details.of_case(asked, arguments.full), console)
        bench = Bench(targets, [case])
        for target, result in zip(targets, results, strict=True):
            declared = target.declaration_for(case).described()
            sections = [("It declares", declared)] * bool(declared)
            sections += [("Verdict", _reasons(result)), *details.of_result(result, bench)]
            show_sections(f"{target.name}: {result.status}", sections, console)
    return int(any(result.status == "failed" for result in results)) if checked else 2


def _case_named(name: str, cases: list[Case]) -> Case:
    known, id = {case.id: case for case in cases}, name.strip().lower()
    if id in known:
        return known[id]
    close = [other for other in known if id in other] or difflib.get_close_matches(id, known)
    hint = f"Did you mean {' or '.join(close[:SUGGESTIONS])}?"
    raise ValueError(
        f"unknown case {name!r}. {hint if close else 'An id is like adam/first-step.'}"
    )


def _verdict(target: Target, case: Case) -> Result:
    if runner.cases_for(target, [case]):
        return runner.check_case(target, case)
    return Result(target.name, case, "unsupported", "the case is not for one that declares this")


def _reasons(result: Result) -> list[str]:
    if result.status == "passed" and result.worst:
        return [f"Its largest error is {result.worst.share:.2g} of the tolerance."]
    return result.message.split("; ") if result.wrong else [result.message]
