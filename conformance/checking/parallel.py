"""Checks in several processes, for a target that spends its time waiting for a compiler."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

from conformance.checking.runner import check_case
from conformance.checking.workers import map_in_workers
from conformance.protocol.case import Case
from conformance.protocol.judge import Result
from conformance.targets.target import Target

Job = tuple[int, Case]  # the number of a target, and a case for it
OpenTargets = Callable[[], AbstractContextManager[list[Target]]]


def check_in_parallel(open_targets: OpenTargets, jobs: list[Job]) -> Iterator[tuple[int, Result]]:
    """Each job's position and result. A process takes whole subjects, which share kernels."""
    by_subject = defaultdict(list)
    for position, (_, case) in enumerate(jobs):
        by_subject[case.subject].append(position)
    batches = sorted(by_subject.values(), key=len, reverse=True)
    workers = min(os.cpu_count() or 1, len(batches), 8) or 1
    work = ([jobs[position] for position in batch] for batch in batches)
    done = map_in_workers(partial(_check_batch, open_targets), work, workers)
    for batch, results in zip(batches, done, strict=True):
        yield from zip(batch, results, strict=True)


def _check_batch(open_targets: OpenTargets, batch: list[Job]) -> list[Result]:
    with open_targets() as targets:
        return [check_case(targets[number], case) for number, case in batch]
