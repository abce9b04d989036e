"""Takes an optimizer through the steps of a request. Each library's adapter fills in its calls."""

from typing import Any

from conformance.protocol.case import Reply, Request
from refopt.arrays import Array


class Run:
    """One optimizer working through a request. An adapter fills in the library's calls."""

    def __init__(self, request: Request) -> None:
        self.request = request

    def step(self, learning_rate: float, step: dict[str, Any]) -> dict[str, Array]:
        """Take a step, and return the dense gradients as they are afterwards."""
        raise NotImplementedError

    def reload(self) -> None:
        """Save the state, and go on with a new optimizer that has loaded it."""
        raise NotImplementedError

    def outputs(self) -> Reply:
        """The "parameters", and the "state" if it can be read."""
        raise NotImplementedError

    def finish(self) -> Reply:
        """Take all steps, and return the reply."""
        gradients = {}
        for step in self.request["steps"]:
            if step["reload"]:
                self.reload()
            gradients = self.step(step["learning_rate"], step)
        return self.outputs() | {"gradients": gradients}

    def laid_out(self, role: str, array: Array, convert: Any) -> Any:
        """A converted copy of one of the "parameters" or "gradients", laid out as requested."""
        if self.request["transposed"] == role:
            return convert(array.swapaxes(-1, -2).copy()).swapaxes(-1, -2)
        return convert(array.copy())
