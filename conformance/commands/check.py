"""`refopt check`"""

import contextlib
import shlex
from argparse import Namespace
from functools import partial

from rich.console import Console

from conformance.checking import runner
from conformance.checking.diagnosis import diagnose
from conformance.checking.experiments import Bench
from conformance.checking.parallel import check_in_parallel
from conformance.commands.shared import targets_of, with_progress
from conformance.reports import files, terminal
from conformance.reports.report import Report
from conformance.targets.target import CannotRunError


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
    minimum = _percentage(arguments.min_coverage)
    cases = runner.select(arguments.cases, arguments.dtype)
    with targets_of(arguments) as targets:
        work = []
        for number, target in enumerate(targets):
            own = runner.select([*target.sample]) if target.sample else cases
            work += [(number, case) for case in runner.cases_for(target, own)]
        if targets[0].compiles_slowly:
            done = check_in_parallel(partial(targets_of, arguments), work)
            results = [r for _, r in sorted(with_progress(done, "Checking", len(work)))]
        else:
            results = [runner.check_case(targets[i], c) for i, c in with_progress(work, "Checking")]
        results = list(runner.with_expected_failures(results, reasons))
        bench, options = Bench(targets, cases), _target_options(arguments)
        report = Report(targets, results, diagnose(results, bench), minimum, options, bench)
        terminal.show(report, console)
        for path, render in forms.items():
            if path:
                path.write_text(render(report) + "\n", encoding="utf-8")
    return report.exit_status


def _percentage(text: str) -> float:
    """The value of --min-coverage. A bare 0.8 is refused, since it would let anything pass."""
    with contextlib.suppress(ValueError):
        percent = float(text.strip().removesuffix("%"))
        if 1 < percent <= 100 or percent == 0 or (0 < percent <= 1 and "%" in text):
            return percent
    raise ValueError(f"--min-coverage is a percentage up to 100, such as 80 or 80%; got {text!r}")


def _target_options(arguments: Namespace) -> str:
    """The options that say which target is meant and how it is judged, as they are typed."""
    given = {name: getattr(arguments, name) for name in ("exec", "device", "like", "declare")}
    if arguments.exec is None:
        given = {"target": arguments.target or "mlx_backend"} | given
    pairs = ((f"--{name}", str(value)) for name, value in given.items() if value)
    return shlex.join(word for pair in pairs for word in pair)
