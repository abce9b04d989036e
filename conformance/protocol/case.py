"""A case: a request that any implementation can answer, and the answer that is expected."""

from dataclasses import dataclass, field
from typing import Any

import ml_dtypes  # noqa: F401  (cases name their dtype, and this teaches NumPy "bfloat16")

from refopt.arrays import Array

# Raise this whenever an expected value or a tolerance of an existing case changes.
SPEC_VERSION = 2

Request = dict[str, Any]
Reply = dict[str, Any]

# The parts of a reply that are values of the parameters, in their shapes and dtypes.
POINTS = ("parameters", "evaluation_parameters")


@dataclass(frozen=True, eq=False)
class Case:
    """One golden record. docs/protocol.md describes requests and replies.

    Attributes:
        id: A stable, path-like name.
        subject: The rule or other part of the specification that it tests.
        catches: The ids of catalogued mistakes that it is there to reject.
        needs: The features that a target must declare for the subject.
        request: All that the target gets to see.
        exact: Beginnings of the paths whose values are defined bit for bit.
        omitted: Beginnings of the paths that are not compared.
        expected: For each path in the reply, its "value", "tolerance" and "dtype".
        tensors: In a large case, the arrays above are small patterns. This then lists the real
            parameters, each as its pattern's name and its shape. See `suite.spreading`.
    """

    id: str
    subject: str
    catches: list[str]
    needs: list[str]
    request: Request
    exact: list[str] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)
    expected: dict[str, dict[str, Array | Any]] = field(default_factory=dict)
    tensors: list[Any] = field(default_factory=list)

    @property
    def is_large(self) -> bool:
        """Whether it is stored as patterns, or has been spread from them to many values."""
        arrays = self.request.get("parameters", {}).values()
        return bool(self.tensors) or len(arrays) > 64 or sum(x.size for x in arrays) > 4000

    @property
    def dtype(self) -> str:
        """The dtype of the parameters or arguments."""
        return self.request["dtype"]

    @property
    def pinned(self) -> bool:
        """Whether it is there to test a named dialect."""
        return any(need.startswith("like-") for need in self.needs)
