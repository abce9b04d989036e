"""`refopt check`"""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from conformance import runner
from conformance.diagnosis import diagnose
from conformance.reports import files, terminal
from conformance.reports.report import Report
from conformance.targets import open_targets
from conformance.targets.process import ProcessTarget
from conformance.targets.target import CannotRunError, Target

T = TypeVar("T")


def with_progress(items: Sequence[T], description: str) -> Iterable[T]:
    """The items, with a progress bar on standard error."""
    console = Console(stderr=True)
    return track(
        items, description, console=console, transient=True, disable=not console.is_terminal
    )


@contextmanager
def targets_of(arguments: Namespace) -> Iterator[list[Target]]:
    """The targets that --target or --exec names."""
    if arguments.exec is None:
        targets = open_targets(arguments.target or "mlx_backend", arguments.device)
    else:
        targets = [ProcessTarget(arguments.exec, arguments.timeout)]
    try:
        if arguments.exec is not None:
            targets[0].require_device(arguments.device)
        yield targets
    finally:
        for target in targets:
            target.close()


def run(arguments: Namespace, console: Console) -> int:
    forms = {
        arguments.json: files.as_json,
        arguments.junit: files.as_junit,
        arguments.html: files.as_html,
    }
    for path in filter(None, forms):
        if not path.parent.is_dir():
            raise CannotRunError(f"{path}: there is no folder {path.parent}")
    reasons = (
        runner.read_expected_failures(arguments.expect_failures)
        if arguments.expect_failures
        else {}
    )
    cases = runner.select(arguments.cases, arguments.dtype)
    with targets_of(arguments) as targets:
        for target in targets:
            target.like = arguments.like or target.like
        work = [(target, case) for target in targets for case in runner.cases_for(target, cases)]
        results = [runner.check_case(*job) for job in with_progress(work, "Checking")]
    results = list(runner.with_expected_failures(results, reasons))
    report = Report(targets, results, diagnose(results))
    terminal.show(report, console)
    for path, render in forms.items():
        if path:
            path.write_text(render(report) + "\n", encoding="utf-8")
    return report.exit_status
