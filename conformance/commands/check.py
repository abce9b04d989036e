"""`refopt check`"""

import multiprocessing
import os
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from conformance import runner
from conformance.case import Case
from conformance.diagnosis import diagnose
from conformance.judge import Result
from conformance.reports import files, terminal
from conformance.reports.report import Report
from conformance.targets import open_targets
from conformance.targets.process import ProcessTarget
from conformance.targets.target import CannotRunError, Target

T = TypeVar("T")


def with_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """The items, with a progress bar on standard error."""
    console = Console(stderr=True)
    return track(
        items, description, total, console=console, transient=True, disable=not console.is_terminal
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
        for target in targets:
            target.like = getattr(arguments, "like", None) or target.like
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
        work = [(i, case) for i, t in enumerate(targets) for case in runner.cases_for(t, cases)]
        if targets[0].compiles_slowly:
            results = _in_parallel(arguments, work)
        else:
            results = [runner.check_case(targets[i], c) for i, c in with_progress(work, "Checking")]
    results = list(runner.with_expected_failures(results, reasons))
    report = Report(targets, results, diagnose(results))
    terminal.show(report, console)
    for path, render in forms.items():
        if path:
            path.write_text(render(report) + "\n", encoding="utf-8")
    return report.exit_status


def _in_parallel(arguments: Namespace, work: list[tuple[int, Case]]) -> list[Result]:
    """A process compiles one kernel at a time, so each of several takes whole subjects."""
    by_subject = defaultdict(list)
    for job in work:
        by_subject[job[1].subject].append(job)
    batches = sorted(by_subject.values(), key=len, reverse=True)
    workers = min(os.cpu_count() or 1, len(batches), 8) or 1
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        done = with_progress(
            pool.map(partial(_check_batch, arguments), batches), "Checking", len(batches)
        )
        results = {
            (i, r.case.id): r
            for b, rs in zip(batches, done, strict=True)
            for (i, _), r in zip(b, rs, strict=True)
        }
    return [results[i, case.id] for i, case in work]


def _check_batch(arguments: Namespace, batch: list[tuple[int, Case]]) -> list[Result]:
    with targets_of(arguments) as targets:
        return [runner.check_case(targets[i], case) for i, case in batch]
