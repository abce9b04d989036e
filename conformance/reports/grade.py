"""The short report on plain functions, for a student at a terminal."""

import re

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from conformance.checking import beginners
from conformance.checking.parting import Parting, parting_in, simplest
from conformance.protocol.judge import Result
from conformance.reports.report import Report, Row
from conformance.reports.terminal import NOTHING_CHECKED, printable, say
from conformance.targets.function import NOT_WRITTEN, FunctionError, FunctionTarget
from refopt.registry import rule_named, rules

SUGGESTED_SETTINGS = 3
NOT_NAMED = "No single known mistake gives these numbers. Start from the first wrong value below."


def show(report: Report, console: Console) -> None:
    """Print a verdict on each function, and for one that fails, the one failure to look at."""
    for target in report.targets:
        assert isinstance(target, FunctionTarget)
        for row in report.rows_of(target):
            if row.tally.failed:
                _show_failure(report, row, target, console)
            elif row.tally.checked:
                _show_success(row, target, console)
            if row.is_short:
                needed = f"Its coverage is below {report.min_coverage:g}%."
                say(console, f"{row.shortfall()} {needed}", "red")
    if not report.total.checked:
        say(console, NOTHING_CHECKED, "red")


def _cases(count: int) -> str:
    return f"{count} case{'s' * (count != 1)}"


def _show_success(row: Row, target: FunctionTarget, console: Console) -> None:
    tally = row.tally
    verdict = f"{row.subject} in {row.target} passes {tally.passed} of {_cases(tally.checked)}."
    expected = " The others fail as expected." * bool(tally.expected_failures)
    say(console, verdict + expected, "bold green")
    for line in (*target.declaration(row.subject).described(), *target.remarks(row.subject)):
        say(console, line, indent=2)
    settings = rule_named(row.subject)().settings() if row.subject in rules() else {}
    unlocks = [(name, count) for name, count in row.coverage.unlocks.items() if name in settings]
    if more := [f"{name} ({_cases(count)})" for name, count in unlocks[:SUGGESTED_SETTINGS]]:
        say(console, f"More cases run if it takes more arguments: {', '.join(more)}.", indent=2)


def _show_failure(report: Report, row: Row, target: FunctionTarget, console: Console) -> None:
    failed = simplest(result for result in row.results if result.status == "failed")
    message = failed.message.removeprefix(f"{FunctionError.__name__}: ")
    if NOT_WRITTEN in message and not row.tally.passed:
        say(console, message, "yellow")
        return
    count = f"{row.tally.failed} of {_cases(row.tally.checked)}"
    say(console, f"{row.subject} in {row.target} fails {count}.", "bold red")
    parting = report.bench and parting_in(failed, target, report.bench)
    if failed.traceback:
        _show_crash(message, console)
    elif not (parting and parting.values):
        say(console, message, "yellow", indent=2)
    for line in (row.diagnosis.statements() or [NOT_NAMED]) if row.diagnosis else ():
        say(console, f"Diagnosis: {line}", "yellow", indent=2)
    console.print()
    say(console, f"The simplest case that fails is {failed.case.id}.", indent=2)
    if parting:
        _show_parting(failed, parting, console)
    # Unwrapped, so that it can be copied.
    console.print(printable(f"  To see all of it: {report.show_command(failed)}"), soft_wrap=True)


def _show_crash(message: str, console: Console) -> None:
    error, *place = re.split(r", in (?=.+, line \d)", message, maxsplit=1)
    say(console, error, "yellow", indent=2)
    for text in place:
        console.print(printable(f"  In {text}"), style="yellow", soft_wrap=True)
    if advice := beginners.advice_on(error):
        say(console, f"Hint: {advice}", indent=2)


def _show_parting(failed: Result, parting: Parting, console: Console) -> None:
    call, steps = parting.call, len(failed.case.request["steps"])
    event = "The numbers first part" if parting.values else "The error arises"
    say(console, f"{event} in step {parting.step} of {steps}, which was given:", indent=2)
    settings = ", ".join(f"{name}={value!r}" for name, value in call.settings.items())
    say(console, f"t={call.t}, {settings}", indent=4)
    if not parting.values:
        keys = ", ".join(f'"{key}"' for key in call.state)
        state = f"state with the keys {keys}" if keys else "an empty state"
        say(console, f"x and g of shape {call.x.shape}, and {state}", indent=4)
        return
    element = str(list(parting.index)) * bool(parting.index)
    gradient = f"g{element} = {call.g[parting.index]:.7g}"
    say(console, f"x and g of shape {call.x.shape}, with {gradient}", indent=4)
    table = Table("", box=None)
    for heading in ("before", "yours", "right", ""):
        table.add_column(heading, justify="right")
    for value in parting.values:
        digits = _digits_to_tell(value.got, value.expected) if value.is_wrong else 6
        numbers = [f"{number:.{digits}g}" for number in (value.before, value.got, value.expected)]
        style = "red" if value.is_wrong else None
        table.add_row(printable(value.name), *numbers, "wrong" * value.is_wrong, style=style)
    console.print(Padding(table, (1, 0, 1, 3), expand=False))


def _digits_to_tell(got: float, expected: float) -> int:
    return next((n for n in range(6, 17) if f"{got:.{n}g}" != f"{expected:.{n}g}"), 17)
