"""The report for a terminal. A target's own text is shown as text, never as markup."""

import re

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from conformance.reports.report import Report

FAILURES_SHOWN = 5  # for each target and subject


def printable(text: str) -> str:
    """The text with control characters, which a terminal would obey and XML forbids, escaped."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]", lambda m: ascii(m[0])[1:-1], text)


def show(report: Report, console: Console) -> None:
    """Print a table for each target, its failures with their diagnosis, and the totals."""

    def say(text: str, style: str = "", indent: int = 0) -> None:
        console.print(Padding(Text(printable(text), style), (0, 0, 0, indent), expand=False))

    matrix = report.matrix()
    for target in report.targets:
        say(f"{target.name} on {target.device}", "bold")
        facts = [
            target.version,
            target.like and f"like {target.like}",
            f"spec version {report.spec_version}",
        ]
        say(", ".join(filter(None, facts)))
        table = Table("Subject", box=box.SIMPLE_HEAD)
        for heading in ("Passed", "Failed", "Unsupported", "Worst error / tolerance"):
            table.add_column(heading, justify="right")
        for subject, row in matrix.items():
            if (tally := row.get(target.name)) and tally.checked:
                expected = f" (+{tally.expected_failures} expected)" * bool(tally.expected_failures)
                worst = (
                    ""
                    if tally.worst is None
                    else f"{tally.worst:{'.2f' if tally.worst < 100 else '.1e'}}"
                )
                cells = [tally.passed, f"{tally.failed}{expected}", tally.unsupported, worst]
                table.add_row(subject, *map(str, cells), style="red" if tally.failed else None)
        console.print(table)
    if any(result.worst and "16" in result.case.dtype for result in report.results):
        say("Near 1 is normal for 16-bit cases: their tolerance is the final rounding.\n", "dim")
    diagnoses = {(d.target, d.subject): d for d in report.diagnoses}
    for key in dict.fromkeys((result.target, result.case.subject) for result in report.failures):
        failures = [r for r in report.failures if (r.target, r.case.subject) == key]
        say(f"{key[1]} fails in {key[0]}", "bold red")
        for result in failures[:FAILURES_SHOWN]:
            say(result.case.id, indent=2)
            say(result.message, indent=4)
        if len(failures) > FAILURES_SHOWN:
            say(
                f"and {len(failures) - FAILURES_SHOWN} more; --json and --html have them all",
                indent=2,
            )
        if key in diagnoses:
            say(f"Diagnosis: {diagnoses[key]}", "yellow", indent=2)
        console.print()
    if not report.total.checked:
        say(
            "Nothing was checked: no case that was selected is one that the target supports.", "red"
        )
    say(str(report.total), "bold")
