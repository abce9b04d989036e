"""`refopt check`"""

import contextlib
import shlex
from argparse import Namespace
from collections import defaultdict
from contextlib import AbstractContextManager
from functools import cache, partial

from rich.console import Console

from conformance.checking import runner
from conformance.checking.diagnosis import diagnose
from conformance.checking.experiments import Bench
from conformance.checking.parallel import check_in_parallel
from conformance.commands.shared import recipes_of_own_rules, targets_of, with_progress
from conformance.protocol.case import Case
from conformance.reports import files, grade, terminal
from conformance.reports.report import Report
from conformance.suite import twins
from conformance.targets.function import FunctionTarget
from conformance.targets.source import load_rules
from conformance.targets.target import CannotRunError, Target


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
    with targets_of(arguments) as targets:
        cases = _cases(arguments, console)
        work = [
            (i, c) for i, target in enumerate(targets) for c in runner.sample_for(target, cases)
        ]
        if targets[0].compiles_slowly:
            done = check_in_parallel(partial(_targets_in_worker, _without_classes(arguments)), work)
            results = [r for _, r in sorted(with_progress(done, "Checking", len(work)))]
        else:
            results = [runner.check_case(targets[i], c) for i, c in with_progress(work, "Checking")]
        results = list(runner.with_expected_failures(results, reasons))
        bench, options = Bench(targets, cases), _target_options(arguments)
        report = Report(targets, results, diagnose(results, bench), minimum, options, bench)
        are_functions = all(isinstance(target, FunctionTarget) for target in targets)
        (grade if are_functions else terminal).show(report, console)
        for path, render in forms.items():
            if path:
                path.write_text(render(report) + "\n", encoding="utf-8")
    return report.exit_status


def _cases(arguments: Namespace, console: Console) -> list[Case]:
    """The golden cases that were selected, or with --rules those of the user's rules."""
    if not arguments.rules:
        return runner.select(arguments.cases, arguments.dtype)
    recipes = runner.select(
        arguments.cases, arguments.dtype, recipes_of_own_rules(arguments, console)
    )
    cases, left_out = [], defaultdict(list)
    for recipe in with_progress(recipes, "Running the twins"):
        try:
            cases.append(twins.filled(recipe))
        except twins.NoCaseError as error:
            left_out[str(error)].append(recipe.id)
    for reason, ids in left_out.items():
        console.print(f"Not checked: {', '.join(ids)}, since {reason}.")
    return cases


def _without_classes(arguments: Namespace) -> Namespace:
    """A worker could not unpickle a class of a file that it has not loaded."""
    return Namespace(**vars(arguments) | {"own_rules": []})


_load_rules_once = cache(load_rules)


def _targets_in_worker(arguments: Namespace) -> AbstractContextManager[list[Target]]:
    if arguments.rules:
        _load_rules_once(arguments.rules)
    return targets_of(arguments)


def _percentage(text: str) -> float:
    """The value of --min-coverage. A bare 0.8 is refused, since it would let anything pass."""
    with contextlib.suppress(ValueError):
        percent = float(text.strip().removesuffix("%"))
        if 1 < percent <= 100 or percent == 0 or (0 < percent <= 1 and "%" in text):
            return percent
    raise ValueError(f"--min-coverage is a percentage up to 100, such as 80 or 80%; got {text!r}")


def _target_options(arguments: Namespace) -> str:
    """The options that say which target is meant and how it is judged, as they are typed."""
    names = ("exec", "device", "like", "declare", "rules")
    given = {name: getattr(arguments, name) for name in names}
    if arguments.exec is None:
        given = {"target": arguments.target or "mlx_backend"} | given
    pairs = ((f"--{name}", str(value)) for name, value in given.items() if value)
    return shlex.join(word for pair in pairs for word in pair)
