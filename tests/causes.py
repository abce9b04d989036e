"""Holds the failures of another library to the causes that docs/peers.md shows."""

import fnmatch

from docs.peer_matrix import results_of, targets_of
from tests.pages import ROOT

PAGE = ROOT / "docs/peers.md"

FLOAT16 = "Float16 loses eps and small squares"
VARIANCE = "Centered RMSprop takes the root of a negative variance"
EMPTY = "A tensor without elements raises an error"
SUMS = "Long sums drift on a CPU"
OVERFLOW = "The gradient norm overflows"


def assert_traced(peer, causes, least_passed):
    """`causes` has, for the words that open a paragraph of the page, patterns over failures."""
    results = [result for target in targets_of(peer) for result in results_of(target)]
    failed = {f"{r.target}: {r.case.id}": r.message for r in results if r.status == "failed"}
    matches = {p: fnmatch.filter(failed, f"*{p}") for patterns in causes.values() for p in patterns}
    traced = set().union(*matches.values())
    assert {name: message for name, message in failed.items() if name not in traced} == {}
    assert [pattern for pattern, names in matches.items() if not names] == [], "no longer fail"
    assert [cause for cause in causes if f"**{cause}" not in PAGE.read_text(encoding="utf-8")] == []
    assert sum(result.status == "passed" for result in results) >= least_passed
