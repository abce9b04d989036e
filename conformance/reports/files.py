"""The report as JSON, as JUnit XML and as one HTML page."""

import json
import math
from typing import Any
from xml.etree import ElementTree

import jinja2

from conformance.protocol.judge import Result
from conformance.reports.report import Report, Tally
from conformance.reports.terminal import printable


def strict(value: Any) -> Any:
    """The value with NaN and infinities, which JSON lacks, as text."""
    if isinstance(value, dict):
        return {key: strict(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [strict(entry) for entry in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_json(report: Report) -> str:
    """Counts at the top level, then the targets, diagnoses and every result."""
    facts = ("name", "version", "device", "like")
    document = {
        "spec_version": report.spec_version,
        **report.total._asdict(),
        "targets": [{fact: getattr(target, fact) for fact in facts} for target in report.targets],
        "diagnoses": [vars(diagnosis) for diagnosis in report.diagnoses],
        "results": [
            {
                "target": result.target,
                "id": result.case.id,
                "subject": result.case.subject,
                "status": result.status,
                "message": result.message,
                "worst": result.worst and vars(result.worst) | {"share": result.worst.share},
            }
            for result in report.results
        ],
    }
    return json.dumps(strict(document), indent=1)


def as_junit(report: Report) -> str:
    """One suite for each target. What is unsupported or fails as expected counts as skipped."""
    root = ElementTree.Element("testsuites")
    for target in report.targets:
        results = [result for result in report.results if result.target == target.name]
        tally = Tally.of(results)
        counts = {"tests": len(results), "failures": tally.failed}
        counts["skipped"] = tally.unsupported + tally.expected_failures
        attributes = {name: str(count) for name, count in counts.items()}
        suite = ElementTree.SubElement(root, "testsuite", attributes, name=printable(target.name))
        properties = ElementTree.SubElement(suite, "properties")
        ElementTree.SubElement(
            properties, "property", name="spec_version", value=str(report.spec_version)
        )
        for result in results:
            case = ElementTree.SubElement(
                suite, "testcase", classname=result.case.subject, name=result.case.id
            )
            if result.status != "passed":
                tag = "failure" if result.status == "failed" else "skipped"
                ElementTree.SubElement(case, tag, message=printable(result.message))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode")


def as_html(report: Report) -> str:
    """A page that needs no other file."""
    loader = jinja2.PackageLoader("conformance.reports", ".")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")
    return template.render(report=report, matrix=report.matrix(), decades=_decades)


def _decades(result: Result) -> float:
    """Where a result goes on the plot's axis, which runs from 1e-3 to 1e6 tolerances."""
    assert result.worst
    return math.log10(min(max(result.worst.share, 1e-3), 1e6))
