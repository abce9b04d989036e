"""What several commands need: their targets, and a progress bar."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from conformance.targets import open_targets
from conformance.targets.process import ProcessTarget
from conformance.targets.target import Target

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
