"""The report for a terminal. A target's own text is shown as text, never as markup."""

import re
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from conformance.reports.advice import advice_on
from conformance.reports.details import Section
from conformance.reports.report import Report, Row
from conformance.targets.target import Target

FAILURES_SHOWN = 5  # for each target and subject
STYLES = {"failed": "red", "thin": "yellow"}
NOTHING_CHECKED = "Nothing was checked: no case that was selected is one that the target supports."


def printable(text: str) -> str:
    """The text with control characters, which a terminal would obey and XML forbids, escaped."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]", lambda m: ascii(m[0])[1:-1], text)


def say(console: Console, text: str, style: str = "", indent: int = 0) -> None:
    """Print a paragraph, which is wrapped to the terminal."""
    console.print(Padding(Text(printable(text), style), (0, 0, 0, indent), expand=False))


def show(report: Report, console: Console) -> None:
    """Print a table for each target, its failures with their diagnosis, and the totals."""
    for target in report.targets:
        _show_target(report, target, console)
    if any(result.worst and "16" in result.case.dtype for result in report.results):
        note = "Near 1 is normal for 16-bit cases: their tolerance is the final rounding.\n"
        say(console, note, "dim")
    for row in report.rows:
        if row.tally.failed:
            _show_failures(report, row, console)
    if not report.total.checked:
        say(console, NOTHING_CHECKED, "red")
    say(console, report.summary, "bold")


def _show_target(report: Report, target: Target, console: Console) -> None:
    say(console, f"{target.name} on {target.device}", "bold")
    say(console, ", ".join(filter(None, [target.version, f"spec version {report.spec_version}"])))
    for line in report.declared_by(target):
        say(console, line, indent=2)
    table = Table("Subject", box=box.SIMPLE_HEAD)
    for heading in ("Passed", "Failed", "Cases run", "Worst error / tolerance"):
        table.add_column(heading, justify="right")
    rows = report.rows_of(target)
    for row in rows:
        tally, worst = row.tally, row.tally.worst
        expected = f" (+{tally.expected_failures} expected)" * bool(tally.expected_failures)
        share = "" if worst is None else f"{worst:{'.2f' if worst < 100 else '.1e'}}"
        cells = [tally.passed, f"{tally.failed}{expected}", row.coverage, share]
        table.add_row(row.subject, *map(str, cells), style=STYLES.get(row.verdict))
    console.print(table)
    sparse = [row for row in rows if row.is_short or row.coverage.is_thin]
    for row in sparse:
        say(console, row.shortfall(), "red" if row.is_short else "yellow")
    coverage = report.coverage_of(target)
    if coverage.unlocks and len(sparse) < len(rows):
        say(console, f"The cases that did not run need: {coverage.advice(6)}.")
    if coverage.optional:
        note = "which need refopt's extensions or other libraries' options"
        say(console, f"Not run and not counted: {coverage.optional} more, {note}.", "dim")
    if coverage.unlocks or coverage.optional:
        console.print()


def _show_failures(report: Report, row: Row, console: Console) -> None:
    say(console, f"{row.subject} fails in {row.target}", "bold red")
    failures = row.failures()
    for first, *others in failures[:FAILURES_SHOWN]:
        more = f" and {len(others)} more with the same error" * bool(others)
        say(console, first.case.id + more, indent=2)
        say(console, first.message, indent=4)
    if hidden := sum(map(len, failures[FAILURES_SHOWN:])):
        say(console, f"and {hidden} more; --json and --html have them all", indent=2)
    for line in row.diagnosis.lines() if row.diagnosis else ():
        say(console, f"Diagnosis: {line}", "yellow", indent=2)
    for sentence in advice_on(row.results):
        say(console, f"Advice: {sentence}", "yellow", indent=2)
    # Unwrapped, so that it can be copied.
    console.print(
        printable(f"  To see one: {report.show_command(row.leading_failure())}\n"), soft_wrap=True
    )


def show_sections(title: str, sections: Iterable[Section], console: Console) -> None:
    """Print a case, or a target's verdict on it."""
    say(console, title, "bold")
    for heading, lines in sections:
        say(console, heading, "cyan", indent=2)
        for line in "\n".join(lines).splitlines():
            console.print(Text(printable(f"    {line}")), soft_wrap=True)
    console.print()
