"""Puts cases to targets."""

import copy
import fnmatch
import tomllib
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from conformance.protocol.case import Case
from conformance.protocol.declaration import OWN_DIALECT
from conformance.protocol.declaring import dialects
from conformance.protocol.judge import Result, judge
from conformance.suite import records
from conformance.suite.restating import concerns, restated, too_loose
from conformance.suite.spreading import spread
from conformance.targets.replies import accepted
from conformance.targets.target import CannotRunError, Target, UnsupportedError
from refopt.validation import choose


def select(
    patterns: Sequence[str] = (), dtype: str | None = None, among: Sequence[Case] | None = None
) -> list[Case]:
    """The cases of a dtype whose ids fit a pattern. One without * is an id, or any part of one.

    They are the golden ones, unless others are given as `among`.
    """
    cases = records.read() if among is None else among
    ids = {case.id for case in cases}
    globs = [own if "*" in own or own in ids else f"*{own}*" for own in map(str.lower, patterns)]
    return [
        case
        for case in cases
        if (dtype is None or (dtype == case.dtype and "mixed-dtypes" not in case.needs))
        and any(fnmatch.fnmatchcase(case.id, glob) for glob in globs or ["*"])
    ]


def sample_for(target: Target, cases: Sequence[Case]) -> list[Case]:
    """The cases that concern a target, and of those only its sample if it has one."""
    return cases_for(target, select([*target.sample], among=cases))


def cases_for(target: Target, cases: Sequence[Case]) -> list[Case]:
    """The cases that concern a target. One with a dialect is not asked about the others."""
    if target.like is not None:
        choose("dialect", target.like, [OWN_DIALECT, *dialects()])
    return [case for case in cases if concerns(case, target.declaration_for(case))]


def check_case(target: Target, case: Case) -> Result:
    """One verdict. Whatever the target raises fails this case and no other."""
    if lacking := target.lacks(case):
        return Result(target.name, case, "unsupported", f"needs {', '.join(lacking)}")
    declaration = target.declaration_for(case)
    try:
        case = _without_fixed_settings(target, restated(case, declaration))
    except ValueError as error:
        return Result(target.name, case, "unsupported", f"does not fit the declaration: {error}")
    result = _answered(target, case, declaration.overwrites_gradients)
    if result.status == "passed" and (reason := too_loose(case, declaration)):
        return Result(target.name, case, "unsupported", reason)
    return result


def _without_fixed_settings(target: Target, case: Case) -> Case:
    """A setting that the target has at the case's value, and cannot be told, is not given."""
    fixed = {need for need in case.needs if not target.declares(case.subject, need)}
    if not fixed or "given" not in case.request:
        return case
    given = [name for name in case.request["given"] if name not in fixed]
    return replace(case, request=case.request | {"given": given})


def _answered(target: Target, case: Case, overwrites_gradients: bool) -> Result:
    try:
        full = spread(case)
        # An adapter that writes into its arrays must not spoil the case.
        reply = accepted(target.run(copy.deepcopy(full.request)))
        reads_state = target.declares(case.subject, "read-state")
        result = judge(target.name, full, reply, reads_state, overwrites_gradients)
        is_bulk = case.tensors and result.status == "passed"
        return replace(result, case=case, outputs={}) if is_bulk else result
    except UnsupportedError as error:
        return Result(target.name, case, "failed", f"declared, but replied unsupported: {error}")
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        return Result(target.name, case, "failed", message, traceback=traceback.format_exc())


def check(target: Target, cases: Sequence[Case] | None = None) -> list[Result]:
    """The verdicts on these cases, or on all."""
    return [check_case(target, case) for case in cases_for(target, cases or select())]


def read_expected_failures(path: Path) -> dict[str, str]:
    """From a TOML file: the reason for each pattern over "target: case id" or the id alone."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise CannotRunError(f"{path}: {error}") from None
    for pattern, reason in table.items():
        if not isinstance(reason, str) or not reason.strip():
            raise CannotRunError(f'{path}: {pattern!r} needs a reason, as in "adam/eps" = "why"')
    return table


def with_expected_failures(results: list[Result], reasons: dict[str, str]) -> Iterator[Result]:
    """A failure that was expected is none, and a pass that was not expected is one."""
    for result in results:
        names = (result.case.id, f"{result.target}: {result.case.id}")
        reason = next((r for p, r in reasons.items() if fnmatch.filter(names, p)), None)
        if reason and result.status == "failed":
            yield replace(result, status="expected-failure", message=reason)
        elif reason and result.status == "passed":
            yield replace(result, status="failed", message=f"passed, but was to fail: {reason}")
        else:
            yield result
