"""Compares a reply with what a case expects."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from conformance.protocol.case import Case, Reply
from refopt.arrays import Array
from refopt.trees import flatten

Status = Literal["passed", "failed", "unsupported", "expected-failure"]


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
    """

    target: str
    case: Case
    status: Status
    message: str = ""
    worst: Mismatch | None = None
    outputs: dict[str, Any] = field(default_factory=dict)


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
    mismatches, problems, outputs = [], [], {}
    for path, expected in case.expected.items() if overwrites_gradients else _expectations(case):
        required = path.startswith(("parameters.", "results.")) or (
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
            arrays = (got.astype(np.float64), value, expected["tolerance"])
            index = np.unravel_index(np.argmax(shares(*arrays)), got.shape)
            mismatches.append(
                Mismatch(path, tuple(map(int, index)), *(float(a[index]) for a in arrays))
            )
    worst = max(mismatches, key=lambda mismatch: mismatch.share, default=None)
    if worst and worst.share > 1:
        changed = " (the step changed its input)" if worst.field.startswith("gradients.") else ""
        problems.append(f"{worst}{changed}")
    return Result(
        target, case, "failed" if problems else "passed", "; ".join(problems[:3]), worst, outputs
    )


def _expectations(case: Case) -> Iterator[tuple[str, dict[str, Any]]]:
    """The recorded ones, and that the last step's gradients are left as they were."""
    yield from case.expected.items()
    for step in case.request.get("steps", [])[-1:]:
        for name, g in step["gradients"].items():
            if not isinstance(g, dict) and np.isfinite(g).all():
                intact = {"value": g.astype(np.float64), "tolerance": np.zeros(g.shape)}
                yield f"gradients.{name}", intact | {"dtype": None}
