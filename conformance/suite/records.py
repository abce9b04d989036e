"""The golden records: one file of cases for each subject."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from conformance.protocol.case import SPEC_VERSION, Case
from conformance.protocol.judge import shares
from conformance.suite.recipes import slug
from conformance.suite.tolerances import check_sharp, with_expectations
from refopt.records.files import blaming, read_item, write_item
from refopt.trees import flatten

GOLDEN = Path(__file__).parent.parent / "golden"


def read(directory: Path = GOLDEN) -> list[Case]:
    """All cases in a folder of golden files."""
    return [case for _, cases in _read_files(directory) for case in cases]


def _read_files(directory: Path) -> list[tuple[int, list[Case]]]:
    files = []
    for path in sorted(directory.glob("*.cbor")):
        with blaming(path):
            item = read_item(path)
        files.append((item["spec_version"], [Case(**fields) for fields in item["cases"]]))
    return files


def write(cases: Iterable[Case], directory: Path, dialect: str | None = None) -> list[Path]:
    """Write cases to a folder, and return the files."""
    by_file = defaultdict(list)
    for case in cases:
        by_file[directory / f"{slug(case.subject)}.cbor"].append(vars(case))
    directory.mkdir(parents=True, exist_ok=True)
    for path, items in by_file.items():
        write_item(path, {"spec_version": SPEC_VERSION, "like": dialect, "cases": items})
    return list(by_file)


def fill(recipes: Iterable[Case], directory: Path = GOLDEN) -> list[str]:
    """Bring the golden files up to date, and return the ids of the cases that changed or are new.

    A case that has changed or gone is refused unless SPEC_VERSION was raised, so that a mistake
    in the reference cannot quietly become the expected value.
    """
    files = _read_files(directory)
    old = {case.id: case for _, cases in files for case in cases}
    cases, changed = [], []
    for recipe in recipes:
        stored = old.get(recipe.id)
        # Random numbers and libm differ between platforms, so inputs that are stored stay.
        if stored and stored.tensors == recipe.tensors and _alike(stored.request, recipe.request):
            recipe = replace(recipe, request=stored.request)
        case = with_expectations(recipe)
        check_sharp(case)
        if stored and case.request is stored.request and agrees(stored, case):
            case = replace(case, expected=stored.expected)
        else:
            changed.append(case.id)
        cases.append(case)
    altered = sorted(old.keys() - ({case.id for case in cases} - set(changed)))
    if altered and any(version >= SPEC_VERSION for version, _ in files):
        raise ValueError(
            f"{len(altered)} recorded cases would change, among them {', '.join(altered[:5])}. "
            "If that is meant, raise SPEC_VERSION in conformance/protocol/case.py"
        )
    write(cases, directory)
    return changed


def agrees(stored: Case, fresh: Case) -> bool:
    """Whether two fillings of a case differ only as they may between platforms."""
    # In float64, the reference's own last bits are a visible share of the tolerance.
    drift, slack = (0.5, 0.5) if stored.dtype == "float64" else (1e-3, 0.02)
    return stored.expected.keys() == fresh.expected.keys() and all(
        old["value"].shape == (new := fresh.expected[path])["value"].shape
        and np.all(shares(new["value"], old["value"], old["tolerance"]) <= drift)
        and np.isclose(new["tolerance"].sum(), old["tolerance"].sum(), rtol=slack, atol=0)
        for path, old in stored.expected.items()
    )


def _alike(a: Any, b: Any) -> bool:
    first, second = flatten(a), flatten(b)
    return first.keys() == second.keys() and all(
        np.shape(x) == np.shape(y) and np.allclose(x.astype(float), y.astype(float), 1e-6, 0, True)
        if isinstance(x, np.ndarray)
        else x == y
        for x, y in ((first[path], second[path]) for path in first)
    )
