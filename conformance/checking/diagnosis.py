"""Names what a failing target does, or else says where and when it goes wrong.

A mistake, a dialect or a misused hyperparameter is named only if the reference, changed in that
way, reproduces the target's wrong outputs and still passes the cases that the target passed.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from conformance import cases
from conformance.checking import beginners
from conformance.checking.agreement import affordable, cost, explained, fits, outputs_for
from conformance.checking.experiments import Bench, has_wrong_values
from conformance.checking.findings import Examiner, Finding
from conformance.checking.hyperparameters import misuses
from conformance.checking.parting import PLAINEST, simplest
from conformance.protocol.case import Request
from conformance.protocol.judge import Result
from conformance.protocol.requests import in_dialect
from conformance.suite.mistakes import Mistake
from conformance.targets.function import FunctionTarget
from refopt.registry import rules
from refopt.stepping import blank_state_of


@dataclass(frozen=True)
class Diagnosis:
    """What fits the failures of one target on one subject.

    Attributes:
        mistakes: Ids in the catalogue or in `beginners`, those that explain most first.
        alike: Sets of those that explain the same failures, so that the target may have only one.
        findings: What is known of the failures that no mistake or dialect explains.
        unexplained: The ids of the failed cases of which nothing is known.
    """

    target: str
    subject: str
    mistakes: list[str]
    alike: list[list[str]]
    dialects: list[str]
    findings: list[Finding]
    unexplained: list[str]

    def statements(self) -> list[str]:
        """What is known, one statement each."""
        lines = []
        for id in self.mistakes:
            rivals = next((ids for ids in self.alike if id in ids), [id])
            described = [f"{own}: {_description(own)}" for own in rivals]
            if id == rivals[0]:
                lines.append(_one_of(described))
        lines += [f"It follows {name}'s dialect: try --like {name}" for name in self.dialects]
        lines += [f"{finding.text} [{_some(finding.cases)}]" for finding in self.findings]
        return lines

    def lines(self) -> list[str]:
        """The statements, and one on what they leave open."""
        lines = self.statements()
        if lines and (left := self.unexplained):
            lines.append(f"Nothing known explains {_some(left)}.")
        return lines or ["No known mistake or dialect fits this output."]

    def __str__(self) -> str:
        return "\n".join(self.lines())


def _description(id: str) -> str:
    catalogue = cases.catalogue()
    return catalogue[id].description if id in catalogue else beginners.description(id)


def _one_of(statements: list[str]) -> str:
    return "One of these, which the cases cannot tell apart. " * (
        len(statements) > 1
    ) + " Or: ".join(statements)


def _some(ids: list[str]) -> str:
    return ids[0] + f" and {len(ids) - 1} more" * (len(ids) > 1)


def diagnose(results: Iterable[Result], bench: Bench | None = None) -> list[Diagnosis]:
    """A diagnosis for each target and subject that fails. With a bench it also experiments."""
    by_subject = defaultdict(list)
    for result in results:
        if result.status != "unsupported":
            by_subject[result.target, result.case.subject].append(result)
    targets = bench.targets if bench else {}
    functions = {name for name, target in targets.items() if isinstance(target, FunctionTarget)}
    found = [
        (_quick_diagnosis if key[0] in functions else _diagnosis)(*key, alike, bench)
        for key, alike in by_subject.items()
        if any(result.status == "failed" for result in alike)
    ]
    return [diagnosis for diagnosis in found if diagnosis]


def _quick_diagnosis(
    target: str, subject: str, results: list[Result], bench: Bench | None
) -> Diagnosis | None:
    """For a plain function, whose author mends one mistake at a time and waits for each verdict.

    Only the mistakes that reproduce its simplest failure are tried, a beginner's first, and on
    small cases alone.
    """
    first = simplest(result for result in results if result.status == "failed")
    if first.case.is_large:
        return _diagnosis(target, subject, results, bench)
    if not first.wrong:
        return None
    small = [result for result in results if not result.case.is_large]
    failed, passed = _failed_and_passed(small)
    for known in (beginners.mistakes_for(subject), cases.catalogue()):
        suspects = {m.id: m for m in _within_reach([first], known) if _predicts(m, first)}
        if suspects and (found := _mistakes(failed, passed, bench, suspects)):
            left = _others(failed, found.values())
            return Diagnosis(target, subject, list(found), _alike(found), [], [], left)
    if not first.case.id.endswith(PLAINEST):
        return _diagnosis(target, subject, small, bench, {})
    # It is wrong in the plainest circumstances, so there are none to be searched for.
    findings = _misused_settings([result for result in failed if result.status == "failed"], passed)
    left = _others(failed, (finding.cases for finding in findings))
    return Diagnosis(target, subject, [], [], [], findings, left)


def _others(failed: list[Result], explanations: Iterable[Iterable[str]]) -> list[str]:
    known = {id for ids in explanations for id in ids}
    return [result.case.id for result in failed if result.case.id not in known]


def _diagnosis(
    target: str,
    subject: str,
    results: list[Result],
    bench: Bench | None,
    suspects: Mapping[str, Mistake] | None = None,
) -> Diagnosis | None:
    results = sorted(results, key=lambda result: cost(result.case))
    failed, passed = _failed_and_passed(results)
    suspects = cases.catalogue() if suspects is None else suspects
    explanations = _mistakes(failed, passed, bench, suspects) if suspects else {}
    known = set().union(*explanations.values())
    dialects = []
    if telling := [r for r in affordable(failed) if has_wrong_values(r) and not r.case.pinned]:
        dialects = fitting_dialects(subject, [*telling, *passed])
    left = [r for r in results if r.status == "failed" and r.case.id not in known]
    left = [result for result in left if not (dialects and has_wrong_values(result))]
    findings = _misused_settings(left, passed)
    known |= {id for finding in findings for id in finding.cases}
    examiner = Examiner(results, bench)
    findings += examiner.findings([result for result in left if result.case.id not in known])
    findings += examiner.overwritten_gradients(explanations.get("gradient-overwritten", ()))
    known |= {id for finding in findings for id in finding.cases}
    if not findings and not any(result.status == "failed" for result in failed):
        return None  # it only raised, and its errors say all that is known
    return Diagnosis(
        target,
        subject,
        list(explanations),
        _alike(explanations),
        dialects,
        findings,
        [result.case.id for result in left if result.case.id not in known],
    )


def _failed_and_passed(results: list[Result]) -> tuple[list[Result], list[Result]]:
    """The cheapest come first, since a wrong candidate is soonest found out by a short case."""
    failed = [result for result in results if result.status != "passed" and result.outputs]
    passed = affordable(result for result in results if result.status == "passed")
    return sorted(failed, key=lambda result: cost(result.case)), passed


def _alike(explanations: dict[str, set[str]]) -> list[list[str]]:
    by_cases = defaultdict(list)
    for id, ids in explanations.items():
        by_cases[frozenset(ids)].append(id)
    return [ids for ids in by_cases.values() if len(ids) > 1]


def _mistakes(
    failed: list[Result], passed: list[Result], bench: Bench | None, known: Mapping[str, Mistake]
) -> dict[str, set[str]]:
    """The known mistakes that fit, the best first, and the cases that each explains."""
    small = [result for result in failed if not result.case.is_large]
    large = [result for result in failed if result.case.is_large]
    named = {id for result in failed for id in result.case.catches}
    reachable = _within_reach(small, known)
    found = {}
    for mistake in known.values():
        # A large case is tried only on the mistakes that it was made for, and on those that fit.
        own = [result for result in large if mistake.id in result.case.catches][:1]
        if mistake in reachable or own:
            with mistake.planted():
                if (explained(small) or (own and explained(own))) and (not passed or fits(passed)):
                    tried = [*small, *dict.fromkeys([*own, *affordable(large)])]
                    found[mistake.id] = _with_untried(explained(tried), tried, large)
    found = {id: ids for id, ids in found.items() if ids}
    found = {id: ids for id, ids in found.items() if not any(ids < more for more in found.values())}
    if bench:
        refuted = _refuted(found, small, bench, known)
        found = {id: ids for id, ids in found.items() if id not in refuted}
    return dict(sorted(found.items(), key=lambda item: (-len(item[1]), item[0] not in named)))


def _with_untried(ids: set[str], tried: list[Result], large: list[Result]) -> set[str]:
    """What explains every large failure that it was tried on is taken to explain the others."""
    sample = {result.case.id for result in tried if result.case.is_large}
    return ids | {result.case.id for result in large} if sample and sample <= ids else ids


def _backwards(request: Request) -> Request:
    return request | {"steps": request["steps"][::-1]}


def _refuted(
    found: dict[str, set[str]], failed: list[Result], bench: Bench, known: Mapping[str, Mistake]
) -> set[str]:
    """The mistakes that mispredict the target on a run that no case has: one taken backwards.

    Two mistakes may agree on every case. Stepping a late parameter with zeros, for one, only
    advances its count, as a shared count does. Backwards, its gradients stop and the two differ.
    """
    refuted = set()
    for ids in {frozenset(ids) for ids in found.values()}:
        runs = [r for r in failed if r.case.id in ids and len(r.case.request.get("steps", ())) > 1]
        if runs and (probe := bench.rerun(runs[0], _backwards)).outputs:
            rivals = {id for id in found if found[id] == ids}
            right = {id for id in rivals if _predicts(known[id], probe)}
            if right or probe.status == "passed":
                refuted |= rivals - right
    return refuted


def _predicts(mistake: Mistake, result: Result) -> bool:
    with mistake.planted():
        return fits([result])


def _within_reach(failed: list[Result], known: Mapping[str, Mistake]) -> list[Mistake]:
    """The mistakes in functions that these cases call. No other can explain them."""
    called, previous = set(), sys.getprofile()
    blank_state_of.cache_clear()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
    try:
        for result in failed:
            outputs_for(result.case.request)
    finally:
        sys.setprofile(previous)
    return [m for m in known.values() if inspect.unwrap(m.function).__code__ in called]


def _misused_settings(failed: list[Result], passed: list[Result]) -> list[Finding]:
    runs = [r for r in failed if r.case.request["kind"] == "steps" and has_wrong_values(r)]
    large = [result for result in runs if result.case.is_large]
    findings = []
    for alike, ids in misuses([result for result in runs if result not in large], passed):
        tried = affordable(large)
        ids |= _with_untried(explained(tried, alike[0]), tried, large)
        text = _one_of([f"The hyperparameter {misuse}." for misuse in alike])
        findings.append(Finding(text, [r.case.id for r in runs if r.case.id in ids]))
    return findings


def fitting_dialects(subject: str, results: Sequence[Result]) -> list[str]:
    """The dialects that give this output."""
    names = rules()[subject].DIALECTS if subject in rules() else ()
    free = [result for result in results if not result.case.pinned]
    return [name for name in names if fits(free, partial(in_dialect, dialect=name))]
