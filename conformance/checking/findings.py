"""Describes failures that no known mistake explains: what is wrong, where, and when."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from conformance.checking.agreement import BUDGET, cost
from conformance.checking.conditions import Circumstances, Locator
from conformance.checking.experiments import REMOVALS, Bench, has_wrong_values
from conformance.checking.regions import Region, best_region
from conformance.checking.symptoms import symptom
from conformance.checking.tensors import Tensor, steps_before, tensors_of
from conformance.checking.traits import VIEW
from conformance.protocol.judge import Result

MOST_SPLITS = 4  # separate causes that are looked for among failures of one kind


@dataclass(frozen=True)
class Finding:
    """What some failed cases have in common, as sentences."""

    text: str
    cases: list[str]


def equal_errors(failed: Iterable[Result]) -> list[list[Result]]:
    """The results in sets that have one error. One with wrong values is a set of its own."""
    sets = defaultdict(list)
    for result in failed:
        if has_wrong_values(result):
            sets[result.case.id].append(result)
        else:  # shapes and values in a message make no other error of it
            words = (
                "" if result.wrong else re.sub(r"(?<![a-z\d])[\d, ]+|\bw\d*", "", result.message)
            )
            sets[words].append(result)
    return list(sets.values())


class Examiner:
    """Compares one target's failures on one subject with its passes."""

    def __init__(self, results: Sequence[Result], bench: Bench | None) -> None:
        self.results, self.bench = results, bench
        self.locator, self.case_locator = Locator(), Locator(pools=True)
        self.tensors = {result: tensors_of(result) for result in results}
        self.compared = [r for r in results if r.status == "passed" or r.wrong]
        self.right = [t for r in self.compared for t in self.tensors[r] if not len(t.wrong)]

    def overwritten_gradients(self, explained: Collection[str]) -> Iterator[Finding]:
        """That a step changes the caller's gradients, and when, unless that is explained."""
        changed = [r for r in self.results if any(p.startswith("gradients.") for p in r.wrong)]
        left = [r for r in changed if r.status == "failed" and r.case.id not in explained]
        others = self._cases([result for result in self.compared if result not in changed])
        for _ in range(MOST_SPLITS):
            if left:
                part = self.case_locator.one_cause(self._cases(left), others)
                when = _sentences(self.case_locator.circumstances(self._cases(part), others))
                advice = "If that is meant, declare overwrites_gradients."
                text = f"The step overwrites the caller's gradients.{when} {advice}"
                yield Finding(text, _ids(part))
                left = [result for result in left if result not in part]

    def findings(self, failed: Sequence[Result]) -> Iterator[Finding]:
        """A finding for each kind of failure among these."""
        wrong = [r for r in failed if any(len(tensor.wrong) for tensor in self.tensors[r])]
        errors = equal_errors(result for result in failed if not result.wrong)
        for alike in sorted(errors, key=len, reverse=True)[:MOST_SPLITS]:
            when = self.case_locator.circumstances(self._cases(alike), self._cases(self.compared))
            if when.clauses:
                yield Finding(
                    f"It fails with {textwrap.shorten(alike[0].message, 80)!r}.{_sentences(when)}",
                    _ids(alike),
                )
        for _ in range(MOST_SPLITS):
            if wrong:
                yield (finding := self._wrong_values(wrong))
                wrong = [result for result in wrong if result.case.id not in finding.cases]

    def _cases(self, results: Sequence[Result]) -> list[Tensor]:
        """One tensor to stand for each case, where a fault belongs to no one tensor."""
        return [tensor for result in results for tensor in self.tensors[result][:1]]

    def _wrong_in(self, failed: Sequence[Result]) -> list[Tensor]:
        return [tensor for result in failed for tensor in self.tensors[result] if len(tensor.wrong)]

    def _wrong_values(self, failed: list[Result]) -> Finding:
        """The finding for these cases, or for as many of them as seem to have one cause."""
        wrong, right = self._wrong_in(failed), self.right
        if not any(tensor.path in tensor.result.wrong for tensor in wrong):
            # Only the state is wrong, and a case that does not compare it says nothing of that.
            right = [tensor for tensor in right if "state" not in tensor.result.case.omitted]
        if region := best_region(wrong, right):
            missed = {tensor.result for tensor in wrong if not region.covers(tensor)}
            # A region in a few cases of many is where a wider fault happens to show.
            if 2 * len(missed) > len(failed):
                region = None
            else:
                failed = [result for result in failed if result not in missed]
                wrong, right = self._wrong_in(failed), [t for t in right if region.count(t)]
        passes = list(dict.fromkeys(tensor.result.case.id for tensor in right))
        if not region and len(passes) <= 2 < len(failed) // 4:
            # So few are right that whatever sets them apart is chance.
            when = f" That is so in every case{' but ' * bool(passes)}{' and '.join(passes)}."
        elif len(part := self.locator.one_cause(wrong, right)) < len(failed):
            return self._wrong_values(part)
        else:
            when = self._when(failed, wrong, right)
        return Finding(" ".join([_what(wrong, region) + when, *self._onset(failed)]), _ids(failed))

    def _when(self, failed: list[Result], wrong: list[Tensor], right: list[Tensor]) -> str:
        """Sentences on the circumstances. What an experiment shows outweighs what cases suggest."""
        result = min(failed, key=lambda result: cost(result.case))
        cures, refuted = {}, set()
        for fact, (words, change) in REMOVALS.items():
            if self.bench and all(fact in self.locator.traits(t).facts for t in wrong):
                rerun = self.bench.rerun(result, change)
                if rerun.status == "passed" or _only_gradients(rerun):
                    cures[fact] = f" {result.case.id} is right {words}."
                else:
                    refuted.add(fact)
        right = [t for t in right if cures.keys() <= self.locator.traits(t).facts.keys()]
        when = self.locator.circumstances(wrong, right, refuted)
        # A clause about one kind of view implies that there is a view.
        implied = [VIEW] if any("view" in clause for clause in when.clauses) else []
        clauses = [*(fact for fact in cures if fact not in implied), *when.clauses]
        return _sentences(replace(when, clauses=clauses)) + "".join(cures.values())

    def _onset(self, failed: list[Result]) -> Iterator[str]:
        """The step at which the earliest run goes wrong, unless that is its first."""
        runs = [r for r in failed if len(r.case.request.get("steps", ())) > 1]
        result = min(runs, key=lambda r: (steps_before(r.case), cost(r.case)), default=None)
        if self.bench and result and cost(result.case) <= BUDGET:
            step, _ = self.bench.first_wrong_step(result)
            if step > 1:
                yield f"{result.case.id} first differs at {step_name(result, step)}."


def step_name(result: Result, step: int) -> str:
    """Such as "step 2 of 3 (t = 256)", for a step of the request counted from 1."""
    request, taken = result.case.request, steps_before(result.case)
    count = f" (t = {taken + step:,})" * bool(taken)
    reloaded = ", just after the reload" * bool(request["steps"][step - 1]["reload"])
    return f"step {step} of {len(request['steps'])}{count}{reloaded}"


def _only_gradients(result: Result) -> bool:
    return bool(result.wrong) and not has_wrong_values(result)


def _ids(results: Sequence[Result]) -> list[str]:
    return [result.case.id for result in results]


def _what(wrong: list[Tensor], region: Region | None) -> str:
    results = dict.fromkeys(tensor.result for tensor in wrong)
    fields = Counter(
        p.split(".", 2)[-1] for r in results for p in r.wrong if p.startswith("state.")
    )
    moments = ", ".join(name for name, _ in fields.most_common(3))
    own = [tensor for tensor in wrong if tensor.path in tensor.result.wrong]
    where = f" Where: {region.text}." if region else ""
    if not own:
        return f"The parameters are right, but the state is wrong in {moments}.{where}"
    share = sum(len(tensor.wrong) / tensor.size for tensor in wrong) / len(wrong)
    which = "Elements" if region else "Whole tensors" if share > 0.8 else "Some elements"
    text = f"{which} are {symptom(own)}.{where}"
    if moments:
        return f"{text} The state is wrong in {moments}."
    compared = (path for result in results for path in result.outputs if path.startswith("state."))
    return text + " The state is right." * any(not path.endswith(".step") for path in compared)


def _sentences(when: Circumstances) -> str:
    if not when.clauses:
        return ""
    text = f" Only when {' and '.join(when.clauses)}."
    if when.alternatives:
        text += f" (Equally: when {', or when '.join(when.alternatives)}.)"
    if count := len(when.exceptions):
        text += f" {count} such {'case passes' if count == 1 else 'cases pass'} all the same."
    return text
