"""Compares a reply with what a case expects."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from conformance.protocol.case import POINTS, Case, Reply
from refopt.arrays import Array
from refopt.trees import flatten

Status = Literal["passed", "failed", "unsupported", "expected-failure"]
PIECE = 1 << 15  # elements that are compared at once, so that a large output needs no large copies


@dataclass(frozen=True)
class Mismatch:
    """The element of a field that is furthest from what was expected."""

    field: str
    index: tuple[int, ...]
    got: float
    expected: float
    tolerance: float

    @property
    def share(self) -> float:
        """The error as a share of the tolerance."""
        return float(shares(np.float64(self.got), np.float64(self.expected), self.tolerance))

    def __str__(self) -> str:
        return (
            f"{self.field}{list(self.index)}: got {self.got:.9g}, "
            f"expected {self.expected:.9g} ± {self.tolerance:.2g}"
        )


@dataclass(frozen=True, eq=False)
class Result:
    """One target's verdict on one case.

    Attributes:
        message: Why it did not pass.
        worst: The element with the largest error for its tolerance, if values were compared.
        outputs: What was compared, by path.
        traceback: Where the target raised, if it did.
    """

    target: str
    case: Case
    status: Status
    message: str = ""
    worst: Mismatch | None = None
    outputs: dict[str, Any] = field(default_factory=dict)
    traceback: str = ""

    @cached_property
    def wrong(self) -> dict[str, Array]:
        """For each output that has elements beyond their tolerance, which those are."""
        expected = expectations(self.case)
        masks = {
            path: _shares_of(got, expected[path]) > 1
            for path, got in self.outputs.items()
            if self.status != "passed"
        }
        return {path: mask for path, mask in masks.items() if mask.any()}


def shares(got: Any, expected: Any, tolerance: Any) -> Array:
    """Each element's error as a share of its tolerance. A NaN is infinitely wrong."""
    with np.errstate(all="ignore"):
        share = np.where(got == expected, 0, abs(got - expected) / np.asarray(tolerance, float))
    return np.where(np.isnan(share), np.inf, share)


def judge(
    target: str, case: Case, reply: Reply, reads_state: bool, overwrites_gradients: bool = False
) -> Result:
    """The verdict on a reply. State is required only of a target that declares it."""
    replied = flatten(reply)
    problems, outputs = [], {}
    sections: dict[str, list[Mismatch]] = defaultdict(list)
    for path, expected in (case.expected if overwrites_gradients else expectations(case)).items():
        required = path.partition(".")[0] in (*POINTS, "results") or (
            reads_state and path.startswith("state.") and not path.endswith(".step")
        )
        if path not in replied:
            problems += [f"the reply has no {path}"] * required
            continue
        got, value = np.asarray(replied[path]), expected["value"]
        if got.dtype.kind in "OSUc" or got.shape != value.shape:
            problems.append(f"{path} is {got.dtype} of shape {got.shape}, expected {value.shape}")
            continue
        outputs[path] = got
        if expected["dtype"] not in (None, got.dtype.name):
            problems.append(f"{path} has dtype {got.dtype.name}, expected {expected['dtype']}")
        if got.size:
            sections[path.partition(".")[0]].append(mismatch_in(path, got, expected))
    # Each section speaks for itself: a gradient has no tolerance, so it would always be the worst.
    worsts = [max(found, key=lambda mismatch: mismatch.share) for found in sections.values()]
    beyond = [mismatch for mismatch in worsts if mismatch.share > 1]
    beyond.sort(key=lambda m: (m.field.startswith("gradients."), m.field.startswith("state.")))
    problems = problems[:3] + [
        f"{mismatch}" + " (the step changed its input)" * mismatch.field.startswith("gradients.")
        for mismatch in beyond
    ]
    worst = beyond[0] if beyond else max(worsts, key=lambda m: m.share, default=None)
    return Result(
        target, case, "failed" if problems else "passed", "; ".join(problems), worst, outputs
    )


def mismatch_in(path: str, got: Array, expected: dict[str, Any]) -> Mismatch:
    """The worst element of an output that is not empty."""
    arrays = [np.reshape(a, -1) for a in (got, expected["value"], expected["tolerance"])]
    worst, place = -1.0, 0
    for start in range(0, got.size, PIECE):
        own, value, tolerance = (a[start : start + PIECE].astype(float) for a in arrays)
        if (found := shares(own, value, tolerance)).max() > worst:
            worst, place = found.max(), start + int(found.argmax())
    index = np.unravel_index(place, got.shape)
    return Mismatch(path, tuple(map(int, index)), *(float(a[place]) for a in arrays))


def expectations(case: Case) -> dict[str, dict[str, Any]]:
    """The recorded ones, and that the last step's gradients are left as they were."""
    intact = {
        f"gradients.{name}": {"value": g, "tolerance": np.broadcast_to(0.0, g.shape), "dtype": None}
        for step in case.request.get("steps", [])[-1:]
        for name, g in step["gradients"].items()
        if not isinstance(g, dict) and np.isfinite(g).all()
    }
    return case.expected | intact


def _shares_of(got: Array, expected: dict[str, Any]) -> Array:
    return shares(got.astype(float), np.asarray(expected["value"], float), expected["tolerance"])
