"""What an implementation must offer in order to be checked."""

from collections.abc import Collection, Mapping
from typing import Any

from conformance.protocol.case import Case, Reply, Request
from conformance.protocol.requests import LATER_FEATURES, LATER_SETTINGS
from refopt.arrays import Array


class CannotRunError(Exception):
    """The check cannot start, so there is no verdict."""


class UnsupportedError(Exception):
    """A target declines a request. For something that it declared, that is a failure."""


class Target:
    """An implementation under test. Subclass it, set `supports` and write `run`.

    Attributes:
        like: The dialect to judge it by. None is refopt's own.
        compiles_slowly: Have `refopt check` spread the subjects over several processes.
        supports: For each subject, such as "Adam", its features. "*" stands for all of either,
            except the `LATER_SETTINGS` and `LATER_FEATURES`.
    """

    name: str = "custom"
    version: str = ""
    device: str = "cpu"
    like: str | None = None
    compiles_slowly: bool = False
    supports: Mapping[str, Collection[str]] = {}

    def run(self, request: Request) -> Reply:
        """Answer one request, as docs/protocol.md says. Arrays are NumPy's."""
        raise NotImplementedError

    def close(self) -> None:
        """Release what the target holds."""

    def lacks(self, case: Case) -> list[str]:
        """What the case needs and the target has not declared."""
        if case.subject not in self.supports and "*" not in self.supports:
            return [case.subject]
        return [need for need in case.needs if not self.declares(case.subject, need)]

    def declares(self, subject: str, feature: str) -> bool:
        """Whether the target has this feature for this subject."""
        features = self.supports.get(subject, self.supports.get("*", ()))
        return feature in features or (
            "*" in features and feature not in LATER_SETTINGS | LATER_FEATURES
        )

    def require_device(self, device: str | None) -> None:
        """Raise if a device was asked for and the target runs on another."""
        if device and device != self.device.split()[0] and (device, self.device) != ("gpu", "cuda"):
            raise CannotRunError(f"{self.name} runs on {self.device}, not on {device}")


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
