"""`torch.optim`, or any optimizer class in its style, as a target."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from conformance.protocol import requests
from conformance.protocol.case import Reply, Request
from conformance.targets.run import Run
from conformance.targets.target import CannotRunError, Target
from refopt.arrays import FLOATS, Array, dtype_named
from refopt.interop.torch_settings import TORCH_MOMENTS, TORCH_SETTINGS
from refopt.rule import rule_named

FEATURES = {*FLOATS, "any-rank", "reload", "missing-gradient"}


def to_numpy(tensor: Any) -> Array:
    """A copy."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(dtype_named("bfloat16"))
    return tensor.numpy().copy()


class TorchRun(Run):
    def __init__(self, request: Request, make: Callable[..., Any], device: str) -> None:
        super().__init__(request)
        self.device, self.make = device, make
        self.parameters = {path: self.parameter(x) for path, x in request["parameters"].items()}
        self.optimizer = self.build()
        for path, fields in (request["state"] or {}).items():
            self.optimizer.state[self.parameters[path]] = self.their_state(path, fields)

    def tensor(self, array: Array) -> Any:
        values = torch.from_numpy(array.astype(np.float64))
        return values.to(getattr(torch, array.dtype.name)).to(self.device)

    def parameter(self, x: Array) -> Any:
        return torch.nn.Parameter(self.laid_out("parameters", x, self.tensor))

    def arguments(self) -> dict[str, Any]:
        given = requests.given_settings(self.request)
        return {TORCH_SETTINGS.get(name, name): value for name, value in given.items()}

    def build(self) -> Any:
        return self.make(list(self.parameters.values()), **self.arguments())

    def their_state(self, path: str, fields: dict[str, Any]) -> dict[str, Any]:
        moments = {
            TORCH_MOMENTS.get(k, k): self.tensor(v) for k, v in fields.items() if k != "step"
        }
        fused = self.optimizer.defaults.get("fused")
        step = torch.tensor(float(fields["step"]), device=self.device if fused else "cpu")
        return moments | {"step": step}

    def our_state(self, path: str) -> dict[str, Any]:
        theirs = self.optimizer.state.get(self.parameters[path], {})
        names = {name: ours for ours, name in TORCH_MOMENTS.items()}
        state = {names.get(k, k): to_numpy(v) for k, v in theirs.items() if torch.is_tensor(v)}
        # Its SGD and Muon count no steps, so a count there is the one that was put in.
        counts = not self.request["rule"].endswith(("SGD", "Muon"))
        return {name: value for name, value in state.items() if counts or name != "step"}

    def step(self, learning_rate: float, step: dict[str, Any]) -> dict[str, Array]:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        given = requests.gradients_of(step, lambda g: self.laid_out("gradients", g, self.tensor))
        for path, parameter in self.parameters.items():
            parameter.grad = given.get(path)
        clipping = self.request["clipping"]
        if clipping and clipping["max_grad_norm"]:
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), clipping["max_grad_norm"])
        elif clipping:
            torch.nn.utils.clip_grad_value_(self.parameters.values(), clipping["max_grad_value"])
        self.optimizer.step()
        # Clipping in place is what those two functions are for.
        return {} if clipping else {path: to_numpy(g) for path, g in given.items()}

    def reload(self) -> None:
        saved, self.optimizer = copy.deepcopy(self.optimizer.state_dict()), self.build()
        self.optimizer.load_state_dict(saved)

    def outputs(self) -> Reply:
        return {"parameters": {path: to_numpy(x) for path, x in self.parameters.items()}}


class TorchTarget(Target):
    """Optimizer classes in the style of `torch.optim`.

    Args:
        classes: By the name of the rule that each implements. Cases use the hyperparameters that
            its constructor names.
        state: Whether they keep their state under PyTorch's names, so that it can be set and
            read. Otherwise they are judged on their trajectories.
    """

    version = f"torch {torch.__version__}"
    RUN = TorchRun

    def __init__(
        self,
        classes: Mapping[str, Callable[..., Any]],
        like: str | None = None,
        name: str = "custom",
        device: str | None = None,
        state: bool = False,
    ) -> None:
        self.classes = {rule_named(rule).__name__: make for rule, make in classes.items()}
        self.name, self.like, self.device, self.state = name, like, _available(device), state
        ours = {theirs: name for name, theirs in TORCH_SETTINGS.items()}
        features = FEATURES | ({"set-state", "read-state"} if state else set())
        self.supports: dict[str, set[str]] = {
            rule: features | {ours.get(name, name) for name in inspect.signature(make).parameters}
            for rule, make in self.classes.items()
        }

    def run(self, request: Request) -> Reply:
        run = self.RUN(request, self.classes[request["rule"]], self.device)
        reply = run.finish()
        return reply | {
            "state": {path: run.our_state(path) for path in run.parameters if self.state}
        }

    def require_device(self, device: str | None) -> None:
        self.device = _available(device) if device else self.device


def _available(device: str | None) -> str:
    if device == "gpu":
        if not (accelerator := torch.accelerator.current_accelerator(check_available=True)):
            raise CannotRunError("PyTorch finds no GPU on this machine")
        return accelerator.type
    try:
        return str(torch.zeros(1, device=device or "cpu").device.type)
    except (RuntimeError, AssertionError) as error:
        raise CannotRunError(f"PyTorch cannot use the device {device}: {error}") from None


def targets(device: str | None) -> list[Target]:
    """PyTorch's three implementations of each rule."""
    names = [
        "SGD",
        "RMSprop",
        "Adam",
        "AdamW",
        "Adamax",
        "Adagrad",
        "Adadelta",
        "Adafactor",
        "Muon",
    ]
    variants = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
    found: list[Target] = []
    for variant, switch in variants.items():
        classes = {"Muon": torch.optim.Muon} if variant == "loop" else {}
        for name in names:
            if (
                switch.keys()
                <= inspect.signature(kind := getattr(torch.optim, name)).parameters.keys()
            ):
                classes[name] = functools.partial(kind, **switch)
        target = TorchTarget(classes, "torch", f"torch ({variant})", device, state=True)
        target.supports["Clipping"] = FEATURES | {"max_grad_norm", "max_grad_value"}
        target.supports.get("Muon", set()).discard("any-rank")
        found.append(target)
    return found
