"""What several commands need: their targets, the cases of --rules, and a progress bar."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from conformance.protocol.case import Case
from conformance.protocol.declaring import Declared, named_subjects
from conformance.suite import twins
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
        _declare(targets, arguments)
        is_whole_check = hasattr(arguments, "thorough") and not (arguments.cases or arguments.dtype)
        if is_whole_check and not arguments.thorough:
            for target in targets:
                target.hasten()
        yield targets
    finally:
        for target in targets:
            target.close()


def recipes_of_own_rules(arguments: Namespace, console: Console) -> list[Case]:
    """Those of the rules in --rules. A rule without a twin is an error only if all are so."""
    recipes, reasons = [], []
    for rule in arguments.own_rules:
        try:
            recipes += twins.recipes_of(rule)
        except twins.NoCaseError as error:
            reasons.append(str(error))
    if not recipes:
        raise CannotRunError(reasons[0])
    for reason in reasons:
        console.print(f"Not checked: {reason}.")
    return recipes


def declared_in(arguments: Namespace) -> list[Declared]:
    """The file of --declare, and then --like, which overrides every dialect in it."""
    path, like = (getattr(arguments, option, None) for option in ("declare", "like"))
    return [source for source in (path, like and {"like": like}) if source]


def _declare(targets: list[Target], arguments: Namespace) -> None:
    for source in declared_in(arguments):
        for target in targets:
            target.declare(source)
        supported = {subject for target in targets for subject in target.supports}
        idle = [subject for subject in named_subjects(source) if subject not in supported]
        if idle and "*" not in supported:
            raise ValueError(f"{source}: {targets[0].name} has no {' and no '.join(idle)}")
    for target in targets:
        target.like = getattr(arguments, "like", None) or target.like
