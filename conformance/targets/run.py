"""Takes an optimizer through the steps of a request. Each library's adapter fills in its calls."""

from typing import Any

import numpy as np

from conformance.protocol.case import Reply, Request
from conformance.protocol.requests import with_settings
from refopt.arrays import Array

FILLER = 7  # what lies in memory between the elements of a view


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

    def saved(self) -> Any:
        """The state, in a form that no later step changes."""
        raise NotImplementedError

    def restore(self, saved: Any) -> None:
        """Load that into the running optimizer. The parameters stay as they are."""
        raise NotImplementedError

    def change(self, settings: dict[str, Any]) -> None:
        """Give the running optimizer these hyperparameters. `request` already has them."""
        raise NotImplementedError

    def edit(self, parameters: dict[str, Array]) -> None:
        """Put these values into the parameters, as loading weights would."""
        raise NotImplementedError

    def outputs(self) -> Reply:
        """The "parameters", and the "state" if it can be read."""
        raise NotImplementedError

    def evaluation_parameters(self) -> dict[str, Array]:
        """The values that the optimizer offers for evaluation in place of the parameters."""
        raise NotImplementedError

    def finish(self) -> Reply:
        """Take all steps, and return the reply."""
        gradients, kept = {}, None
        for step in self.request["steps"]:
            if step["reload"]:
                self.reload()
            if step.get("checkpoint") == "keep":
                kept = self.saved()
            if step.get("checkpoint") == "restore" and kept is not None:
                self.restore(kept)
            if "settings" in step:
                self.request = with_settings(self.request, step["settings"])
                self.change(step["settings"])
            if "parameters" in step:
                self.edit(step["parameters"])
            gradients = self.step(step["learning_rate"], step)
        reply = self.outputs() | {"gradients": gradients}
        if self.request.get("evaluates"):
            reply["evaluation_parameters"] = self.evaluation_parameters()
        return reply

    def laid_out(self, role: str, array: Array, convert: Any) -> Any:
        """A converted copy of one of the "parameters" or "gradients", laid out as requested."""
        layout = self.request.get("layout", {}).get(role)
        if layout == "transposed" or self.request["transposed"] == role:
            return convert(array.swapaxes(-1, -2).copy()).swapaxes(-1, -2)
        if layout == "channels-last":
            return convert(array.transpose(0, 2, 3, 1).copy()).swapaxes(1, 3).swapaxes(2, 3)
        if layout == "strided":
            return convert(np.stack([array, np.full_like(array, FILLER)], axis=-1))[..., 0]
        if layout == "offset":
            padded = np.concatenate([np.full(1, FILLER, array.dtype), array.ravel()])
            return convert(padded)[1:].reshape(array.shape)
        return convert(array.copy())
