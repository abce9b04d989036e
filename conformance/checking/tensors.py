"""A result seen tensor by tensor, which is how a kernel goes wrong."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.protocol.case import Case
from conformance.protocol.judge import Result
from refopt.arrays import Array, Shape

SAMPLE = 1024


@dataclass(frozen=True, eq=False)
class Tensor:
    """One parameter of a case, or one result of a call.

    Attributes:
        position: Its place among the tensors of the case, from 0.
        wrong: The flat indices of the elements at which it, or a moment of its shape, is wrong.
    """

    result: Result
    name: str
    position: int
    shape: Shape
    wrong: Array

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def path(self) -> str:
        """Its path among the outputs."""
        return f"{_section(self.result.case)}.{self.name}"

    @cached_property
    def sample(self) -> Array:
        """Some of `wrong`, evenly spaced, with the first and the last."""
        count = len(self.wrong)
        return self.wrong[np.linspace(0, count - 1, min(count, SAMPLE)).round().astype(int)]

    @cached_property
    def gradient_sizes(self) -> Array | None:
        """The magnitudes of its dense gradients, as steps by elements, if its case is spread."""
        case = self.result.case
        given = [step["gradients"].get(self.name) for step in case.request.get("steps", ())]
        dense = [abs(g.astype(np.float32)).ravel() for g in given if isinstance(g, np.ndarray)]
        return np.stack(dense) if dense and not case.tensors else None


def _section(case: Case) -> str:
    return "parameters" if "parameters" in case.request else "results"


def shapes_of(case: Case) -> dict[str, Shape]:
    """The shape of each parameter as the target gets it, or of each result of a call."""
    if case.tensors:
        return {f"w{number}": tuple(shape) for number, (_, shape) in enumerate(case.tensors)}
    if "parameters" in case.request:
        return {name: x.shape for name, x in case.request["parameters"].items()}
    return {path.partition(".")[2]: own["value"].shape for path, own in case.expected.items()}


def steps_before(case: Case) -> int:
    """How many steps the state that the case starts from has taken."""
    return max((own["step"] for own in (case.request["state"] or {}).values()), default=0)


def tensors_of(result: Result) -> list[Tensor]:
    """The tensors that are not empty."""
    shapes = shapes_of(result.case)
    masks: dict[str, Array] = {}
    # Any other wrong field, such as a step count, spoils a tensor in which nothing else is wrong.
    spoiled = set()
    for path, mask in result.wrong.items():
        section, name, *_ = [*path.split("."), ""]
        if section != "gradients" and mask.shape == shapes.get(name):
            masks[name] = mask | masks.get(name, False)
        elif section != "gradients":
            spoiled.add(name)
    masks = {name: np.ones(shapes[name], bool) for name in spoiled & shapes.keys()} | masks
    return [
        Tensor(result, name, position, shape, np.flatnonzero(masks.get(name, False)))
        for position, (name, shape) in enumerate(shapes.items())
        if math.prod(shape)
    ]
