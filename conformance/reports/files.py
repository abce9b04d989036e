"""The report as JSON, as JUnit XML and as one HTML page."""

import json
import math
import time
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

import jinja2

from conformance.protocol.judge import Result
from conformance.reports import details
from conformance.reports.report import Report, Tally
from conformance.reports.terminal import printable

# The page shows so many failures in full, for each row and in all,
DETAILED_IN_ROW, DETAILED = 4, 60
SECONDS_FOR_STEPS = 10  # and runs the target again for this long to find where they begin.


def strict(value: Any) -> Any:
    """The value with NaN and infinities, which JSON lacks, as text."""
    if isinstance(value, dict):
        return {key: strict(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [strict(entry) for entry in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_json(report: Report) -> str:
    """Counts at the top level, then the targets, coverage, diagnoses and every result."""
    facts = ("name", "version", "device", "like")
    document = {
        "spec_version": report.spec_version,
        **report.total._asdict(),
        "min_coverage": report.min_coverage,
        "targets": [
            {fact: getattr(target, fact) for fact in facts}
            | {"declarations": report.declarations_of(target)}
            for target in report.targets
        ],
        "coverage": [
            {"target": row.target, "subject": row.subject, "too_low": row.is_short}
            | {"counted": row.coverage.counted, "percent": row.coverage.percent}
            | asdict(row.coverage)
            for row in report.rows
        ],
        "diagnoses": [asdict(found) | {"text": str(found)} for found in report.diagnoses],
        "results": [
            {
                "target": result.target,
                "id": result.case.id,
                "subject": result.case.subject,
                "status": result.status,
                "message": result.message,
                "worst": result.worst and vars(result.worst) | {"share": result.worst.share},
                "wrong": {path: int(mask.sum()) for path, mask in result.wrong.items()},
                "traceback": result.traceback,
            }
            for result in report.results
        ],
    }
    return json.dumps(strict(document), indent=1)


def as_junit(report: Report) -> str:
    """One suite for each target. What is unsupported or fails as expected counts as skipped.

    With a minimum coverage, each subject has one more test, which fails if too little ran.
    """
    root = ElementTree.Element("testsuites")
    for target in report.targets:
        results = [result for result in report.results if result.target == target.name]
        tally, rows = Tally.of(results), report.rows_of(target)
        gated = rows if report.min_coverage else []
        counts = {
            "tests": len(results) + len(gated),
            "failures": tally.failed + sum(row.is_short for row in gated),
            "skipped": tally.unsupported + tally.expected_failures,
        }
        attributes = {name: str(count) for name, count in counts.items()}
        suite = ElementTree.SubElement(root, "testsuite", attributes, name=printable(target.name))
        properties = ElementTree.SubElement(suite, "properties")
        for name, value in (
            ("spec_version", str(report.spec_version)),
            *(("declaration", line) for line in report.declared_by(target)),
            *((f"coverage.{row.subject}", row.shortfall()) for row in rows),
        ):
            ElementTree.SubElement(properties, "property", name=name, value=printable(value))
        for result in results:
            case = ElementTree.SubElement(
                suite, "testcase", classname=result.case.subject, name=result.case.id
            )
            if result.status != "passed":
                tag = "failure" if result.status == "failed" else "skipped"
                outcome = ElementTree.SubElement(case, tag, message=printable(result.message))
                outcome.text = printable(result.traceback)
        for row in gated:
            case = ElementTree.SubElement(suite, "testcase", classname=row.subject, name="coverage")
            if row.is_short:
                ElementTree.SubElement(case, "failure", message=row.shortfall())
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode")


def as_html(report: Report) -> str:
    """A page that needs no other file."""
    loader = jinja2.PackageLoader("conformance.reports", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    template = environment.get_template("page.html")
    return template.render(report=report, details=_details(report), decades=_decades)


def _details(report: Report) -> dict[Result, list[details.Section]]:
    """The first failures in full. Every row gets one before any gets a second."""
    failures = [row.failures() for row in report.rows]
    chosen = [own[i][0] for i in range(DETAILED_IN_ROW) for own in failures if i < len(own)]
    deadline = time.monotonic() + SECONDS_FOR_STEPS
    return {
        result: [
            *details.of_result(result, report.bench if time.monotonic() < deadline else None),
            *details.of_case(result.case),
        ]
        for result in chosen[:DETAILED]
    }


def _decades(result: Result) -> float:
    """Where a result goes on the plot's axis, which runs from 1e-3 to 1e6 tolerances."""
    assert result.worst
    return math.log10(min(max(result.worst.share, 1e-3), 1e6))
