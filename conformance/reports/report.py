"""What every form of report shows."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from conformance.checking.diagnosis import Diagnosis
from conformance.protocol.case import SPEC_VERSION
from conformance.protocol.judge import Result
from conformance.targets.target import Target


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
class Report:
    """One run of the check."""

    targets: list[Target]
    results: list[Result]
    diagnoses: list[Diagnosis]
    spec_version: int = SPEC_VERSION

    @property
    def total(self) -> Tally:
        return Tally.of(self.results)

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]

    @property
    def exit_status(self) -> int:
        """0 if nothing failed, 1 if something did, and 2 if nothing was checked."""
        return 2 if not self.total.checked else int(self.total.failed > 0)

    def matrix(self) -> dict[str, dict[str, Tally]]:
        """For each subject of which something was checked, each target's tally."""
        cells: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
        for result in self.results:
            cells[result.case.subject][result.target].append(result)
        rows = {s: {t: Tally.of(results) for t, results in row.items()} for s, row in cells.items()}
        return {
            subject: row for subject, row in rows.items() if any(t.checked for t in row.values())
        }
