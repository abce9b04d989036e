"""Looks for the marks that each lower precision leaves in a target's outputs.

Being slightly wrong is no evidence, since a bug is slightly wrong too.
"""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.protocol.case import Request
from conformance.protocol.declaration import Declaration
from conformance.protocol.requests import settings_of
from conformance.suite.tolerances import outputs
from conformance.targets.target import Target
from refopt.arrays import Array, dtype_named
from refopt.registry import rule_named
from refopt.trees import flatten

WIDTH = 128
ITERATING = ("Muon", "NorMuon")
SIZES = [2**power for power in range(7, 17)]
# The rules in which these settings must be on for there to be a moment.
WITH_STATE = {"SGD": {"momentum": 0.75}, "RiemannianSGD": {"momentum": 0.75}}


def precision_of(target: Target, rule: str) -> Declaration:
    """The precisions of which the target shows the marks."""
    names, least = [], 0
    if rule in ITERATING and _iterates_in_bfloat16(target, rule):
        names.append("bfloat16-iterations")
    if _rounds_stochastically(target, rule):
        names.append("stochastic-rounding")
    if _merges_moments(target, rule, SIZES[-1]):
        size = next(size for size in SIZES if _merges_moments(target, rule, size))
        least = size if size > SIZES[0] else 0
        # Beside a far larger element, a code has few levels left and a float has as many as ever.
        is_coded = _levels(target, rule, size, 1e4) < _levels(target, rule, size, 1) / 2
        names.append("8-bit-state" if is_coded else "bfloat16-state")
    is_narrow_anyway = "bfloat16-state" in names and not least
    if not is_narrow_anyway and _keeps_16_bit_state(target, rule):
        names.append("16-bit-state")
    return Declaration(precision=tuple(names), quantized_from=least)


def _iterates_in_bfloat16(target: Target, rule: str) -> bool:
    """From zero, at rate 1 and at this size, the parameter becomes the orthogonalized matrix."""
    g = np.random.default_rng(0).standard_normal((25, 25))
    reply = _answer(target, _request(target, rule, np.zeros(g.shape), [(1.0, g)]))
    moved = reply.get("parameters.w")
    if rule == "Muon" or moved is None:
        return _fits_bfloat16(moved)
    return all(map(_is_a_multiple_of_bfloat16, np.asarray(moved, np.float64)))


def _is_a_multiple_of_bfloat16(row: Array) -> bool:
    """NorMuon scales each row, whose largest element then had one of 128 significands."""
    if not (np.isfinite(row).all() and row.any()):
        return False
    candidates = np.outer(np.arange(128, 256), row / abs(row).max())
    nearest = candidates.astype(dtype_named("bfloat16")).astype(np.float64)
    return len(np.unique(row)) > 3 and bool(np.isclose(candidates, nearest, 1e-5, 0).all(1).any())


def _rounds_stochastically(target: Target, rule: str) -> bool:
    """Equal elements then take two values, all along the tensor."""
    ones = np.ones((16, WIDTH))
    reply = _answer(target, _request(target, rule, 1.5 * ones, [(0.3, ones)], "bfloat16"))
    rows = np.asarray(reply.get("parameters.w", ones), np.float64).reshape(4, -1)
    return len(np.unique(rows)) == 2 and all(len(np.unique(row)) == 2 for row in rows)


def _keeps_16_bit_state(target: Target, rule: str) -> bool:
    g = np.random.default_rng(0).standard_normal((4, 8))
    reply = _answer(target, _request(target, rule, g, [(0.25, g), (0.25, -g / 3)], "bfloat16"))
    moments = [m for path, m in reply.items() if path.startswith("state.") and np.size(m) > 1]
    return bool(moments) and _fits_bfloat16(np.concatenate(moments, axis=None, dtype=float))


def _fits_bfloat16(array: Array | None) -> bool:
    if array is None or len(np.unique(array := np.asarray(array, np.float64))) < 4:
        return False
    return bool(np.all(array.astype(dtype_named("bfloat16")) == array))


def _merges_moments(target: Target, rule: str, size: int) -> bool:
    """Whether moments that differ only a little become equal when they are stored."""
    return _levels(target, rule, size, 1) < 1 / 2


def _levels(target: Target, rule: str, size: int, outlier: float) -> float:
    """The least share of the reference's distinct values that one of the target's outputs has.

    The first step, at rate 0, leaves slightly different moments. The second shows them.
    """
    row = np.linspace(1, 1 + 1 / 16, WIDTH)
    row[::16] = outlier * row[-1]
    g = np.tile(row, (size // WIDTH, 1))
    request = _request(target, rule, 0 * g, [(0.0, g), (0.25, np.full_like(g, -1 / 64))])
    got, right = _answer(target, request), outputs(request)
    # Muon's iterations may round for themselves, so only its state can tell.
    sections = ("state.",) if rule in ITERATING else ("state.", "parameters.")
    shares = [1.0]
    for path, values in got.items():
        if path.startswith(sections) and np.size(right.get(path, ())) == size:
            theirs, ours = (len(np.unique(a)) for a in (values, right[path]))
            # A state that is dropped leaves just one value, and that is no rounding.
            if ours > WIDTH / 2 and (theirs > 1 or outlier > 1):
                shares.append(theirs / ours)
    return min(shares)


def _request(
    target: Target, rule: str, x: Array, steps: list[tuple[float, Array]], dtype: str = "float32"
) -> Request:
    given: dict[str, Any] = {"learning_rate": steps[-1][0]}
    given |= {k: v for k, v in WITH_STATE.get(rule, {}).items() if target.declares(rule, k)}
    return {
        "kind": "steps",
        "rule": rule,
        "settings": settings_of(replace(rule_named(rule)(), **given)),
        "given": sorted(given),
        "clipping": None,
        "dtype": dtype,
        "transposed": None,
        "parameters": {"w": x.astype(dtype)},
        "state": None,
        "steps": [
            {"learning_rate": rate, "reload": False, "gradients": {"w": g.astype(dtype)}}
            for rate, g in steps
        ],
    }


def _answer(target: Target, request: Request) -> dict[str, Any]:
    """The reply by path. A target that cannot answer shows no mark, and the check says why."""
    if not target.declares(request["rule"], request["dtype"]):
        return {}
    try:
        return flatten(target.run(copy.deepcopy(request)))
    except Exception:
        return {}
