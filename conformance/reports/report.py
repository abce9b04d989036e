"""What every form of report shows."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from conformance.checking.agreement import cost
from conformance.checking.coverage import Coverage
from conformance.checking.diagnosis import Diagnosis
from conformance.checking.experiments import Bench
from conformance.checking.findings import equal_errors
from conformance.protocol.case import SPEC_VERSION
from conformance.protocol.judge import Result
from conformance.targets.target import Target
from refopt.registry import rules


class Tally(NamedTuple):
    """Counts of verdicts, and the largest error as a share of its tolerance."""

    passed: int
    failed: int
    expected_failures: int
    unsupported: int
    worst: float | None

    @classmethod
    def of(cls, results: list[Result]) -> "Tally":
        counts = Counter(result.status for result in results)
        worst = max((result.worst.share for result in results if result.worst), default=None)
        return cls(
            counts["passed"],
            counts["failed"],
            counts["expected-failure"],
            counts["unsupported"],
            worst,
        )

    @property
    def checked(self) -> int:
        return self.passed + self.failed + self.expected_failures

    def __str__(self) -> str:
        expected = f", {self.expected_failures} failed as expected" * bool(self.expected_failures)
        return (
            f"{self.passed} passed, {self.failed} failed{expected}, {self.unsupported} unsupported"
        )


@dataclass(frozen=True)
class Row:
    """One target on one subject that it supports."""

    target: str
    subject: str
    results: list[Result]
    coverage: Coverage
    diagnosis: Diagnosis | None
    is_short: bool  # of the coverage that was demanded

    @property
    def tally(self) -> Tally:
        return Tally.of(self.results)

    @property
    def verdict(self) -> str:
        """One word for the whole row."""
        if self.tally.failed or self.is_short:
            return "failed"
        if self.coverage.is_thin:
            return "thin"
        return "expected-failure" if self.tally.expected_failures else "passed"

    def failures(self) -> list[list[Result]]:
        """The failed cases, with those that have one error together."""
        return equal_errors(result for result in self.results if result.status == "failed")

    def leading_failure(self) -> Result:
        """A failure that the first line of the diagnosis is about."""
        failed, found = [result for alike in self.failures() for result in alike], self.diagnosis
        if found and found.mistakes:
            return next((r for r in failed if found.mistakes[0] in r.case.catches), failed[0])
        ids = found.findings[0].cases if found and found.findings and not found.dialects else ()
        return min(
            (r for r in failed if r.case.id in ids), key=lambda r: cost(r.case), default=failed[0]
        )

    def shortfall(self) -> str:
        """A sentence on how much ran and what the rest needs."""
        needs = f" The others need: {self.coverage.advice()}." * bool(self.coverage.unlocks)
        return f"{self.subject}: {self.coverage} of the cases ran.{needs}"


@dataclass(frozen=True)
class Report:
    """One run of the check.

    Attributes:
        min_coverage: The percentage of each subject's cases that must have run.
        target_options: What `refopt show` needs on its command line to open the same targets.
        bench: With it, the HTML page finds the step at which each failure begins.
    """

    targets: list[Target]
    results: list[Result]
    diagnoses: list[Diagnosis]
    min_coverage: float = 0
    target_options: str = ""
    bench: Bench | None = None
    spec_version: int = SPEC_VERSION

    @property
    def total(self) -> Tally:
        return Tally.of(self.results)

    @property
    def exit_status(self) -> int:
        """0 if all is well, 1 for a failure or too little coverage, 2 if nothing was checked."""
        return int(any(row.verdict == "failed" for row in self.rows)) if self.total.checked else 2

    @cached_property
    def rows(self) -> list[Row]:
        """Each target's subjects, but for those that it does not claim at all."""
        cells = defaultdict(list)
        for result in self.results:
            cells[result.target, result.case.subject].append(result)
        targets = {target.name: target for target in self.targets}
        diagnoses = {(found.target, found.subject): found for found in self.diagnoses}
        rows = []
        for (name, subject), results in cells.items():
            coverage = Coverage.of(targets[name], results)
            if coverage.counted and targets[name].claims(subject):
                is_short = coverage.percent < self.min_coverage
                diagnosis = diagnoses.get((name, subject))
                rows.append(Row(name, subject, results, coverage, diagnosis, is_short))
        return rows

    def rows_of(self, target: Target) -> list[Row]:
        return [row for row in self.rows if row.target == target.name]

    def coverage_of(self, target: Target) -> Coverage:
        """Over all the subjects that it supports."""
        return Coverage.of(target, [r for row in self.rows_of(target) for r in row.results])

    def declarations_of(self, target: Target) -> dict[str, list[str]]:
        """Each thing that it declares, and the subjects that it is declared for."""
        subjects = defaultdict(list)
        for row in self.rows_of(target):
            remarks = target.remarks(row.subject)
            if row.subject in rules() and not target.declares(row.subject, "read-state"):
                remarks = remarks or ["Its state is not read, so no moments are compared."]
            for sentence in (*target.declaration(row.subject).described(), *remarks):
                subjects[sentence].append(row.subject)
        return dict(subjects)

    def declared_by(self, target: Target) -> list[str]:
        """The same as lines, which name the subjects unless it is all of several."""
        count = len(self.rows_of(target))
        return [
            sentence if len(subjects) == count > 1 else f"{', '.join(subjects)}: {sentence}"
            for sentence, subjects in self.declarations_of(target).items()
        ]

    def show_command(self, result: Result) -> str:
        """The command that shows this failure in full."""
        return f"refopt show {result.case.id} {self.target_options}".strip()

    @property
    def summary(self) -> str:
        """The counts, and a warning if they hide that little was checked."""
        short = dict.fromkeys(row.subject for row in self.rows if row.is_short)
        thin = dict.fromkeys(row.subject for row in self.rows if row.coverage.is_thin)
        if short:
            return f"{self.total}; coverage is below {self.min_coverage:g}% for {', '.join(short)}"
        if thin and self.total.checked:
            return f"{self.total}; but most cases did not run for {', '.join(thin)}"
        return str(self.total)
