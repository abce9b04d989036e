"""`torch.optim`, or any optimizer class in its style, as a target."""

import functools
import inspect
import io
from typing import Any, ClassVar

import numpy as np
import torch

from conformance.protocol import requests
from conformance.protocol.case import Reply, Request
from conformance.targets.arguments import named_parameters
from conformance.targets.groups import Group, groups_of
from conformance.targets.state import StatefulRun
from conformance.targets.target import CannotRunError, Target
from conformance.targets.wrapper import WITH_VIEWS, Keywords, Make, Wrapper
from refopt.arrays import FLOATS, Array, dtype_named

# What a caller can do between two steps.
INTERVENTIONS = {"changed-settings", "edited-parameters", "replaced-storage", "rollback"}


def to_numpy(tensor: Any) -> Array:
    """A copy. Quantized state gives the values that it stands for."""
    if type(tensor).dequantize is not torch.Tensor.dequantize:
        tensor = tensor.dequantize()
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(dtype_named("bfloat16"))
    return tensor.numpy().copy()


def assign(holder: dict[str, Any], key: str, value: Any) -> None:
    """Fill a tensor that is there, since a compiled or captured step holds on to it."""
    if torch.is_tensor(holder.get(key)):
        holder[key].fill_(value)
    else:
        holder[key] = value


class TorchRun(StatefulRun):
    def __init__(self, request: Request, make: Make, keywords: Keywords, device: str) -> None:
        super().__init__(request)
        self.device, self.make, self.keywords = device, make, keywords
        self.parameters = {path: self.parameter(x) for path, x in request["parameters"].items()}
        self.groups = groups_of(request)
        self.buffers: dict[str, Any] = {}
        self.optimizer = self.build()

    def tensor(self, array: Array) -> Any:
        values = torch.from_numpy(array.astype(np.float64))
        return values.to(getattr(torch, array.dtype.name)).to(self.device)

    def parameter(self, x: Array) -> Any:
        return torch.nn.Parameter(self.laid_out("parameters", x, self.tensor))

    def arguments(self, request: Request) -> dict[str, Any]:
        """The constructor's keywords. One whose default is a tensor gets a tensor."""
        passed = self.keywords(request)
        for name, parameter in named_parameters(self.make).items():
            if name in passed and torch.is_tensor(parameter.default):
                passed[name] = parameter.default.new_tensor(passed[name])
        return passed

    def build(self) -> Any:
        parameters = list(self.parameters.values())
        if self.request.get("groups"):
            parameters = [self.param_group(group) for group in self.groups]
        return self.make(parameters, **self.arguments(self.request))

    def param_group(self, group: Group) -> dict[str, Any]:
        """A group's keys need not be the constructor's, so a second optimizer shows them."""
        stand_in = self.parameter(self.request["parameters"][group.paths[0]])
        keys = self.make([stand_in], **self.arguments(group.request)).param_groups[0]
        return keys | {"params": [self.parameters[path] for path in group.paths]}

    def holders(self, path: str) -> dict[str, dict[str, Any]]:
        """The dicts in which a parameter's state may be, by the prefix of their keys."""
        parameter = self.parameters[path]
        groups = self.optimizer.param_groups
        group: Any = next((g for g in groups if id(parameter) in map(id, g["params"])), {})
        own = self.optimizer.state.get(parameter, {})
        return {"": own, "group.": group, "optimizer.": vars(self.optimizer)}

    def kept(self, path: str) -> dict[str, Any]:
        return {
            f"{prefix}{key}": value
            for prefix, holder in self.holders(path).items()
            for key, value in holder.items()
            if isinstance(value, torch.Tensor | int | float)
        }

    def as_array(self, value: Any) -> Array:
        return to_numpy(value) if torch.is_tensor(value) else np.array(value)

    @torch.no_grad()
    def put(self, path: str, key: str, values: Array) -> None:
        prefix, dot, key = key.rpartition(".")
        parameter = self.parameters[path]
        holder = self.holders(path)[prefix + dot] if dot else self.optimizer.state[parameter]
        if values.dtype.kind == "i":
            assign(holder, key, values.item())
            return
        if holder.get(key) is None:  # a velocity that rests
            holder[key] = torch.empty_like(parameter)
        holder[key].copy_(self.tensor(values).reshape(holder[key].shape))

    def rewind(self) -> None:
        self.edit(self.request["parameters"])

    def step(self, learning_rate: float, step: dict[str, Any]) -> dict[str, Array]:
        scales = {id(self.parameters[p]): g.lr_scale for g in self.groups for p in g.paths}
        for group in self.optimizer.param_groups:
            for first in group["params"][:1]:
                assign(group, "lr", learning_rate * scales.get(id(first), 1.0))
        given = requests.gradients_of(step, lambda g: self.laid_out("gradients", g, self.tensor))
        if self.request.get("reuses_gradients"):
            given = {k: self.buffers.setdefault(k, g).copy_(g) for k, g in given.items()}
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

    def change(self, settings: dict[str, Any]) -> None:
        """As a scheduler does it: only the keys whose values are new are written."""
        before, (self.groups[0],) = self.param_group(self.groups[0]), groups_of(self.request)
        for key, value in self.param_group(self.groups[0]).items():
            if key != "params" and repr(value) != repr(before[key]):
                for group in self.optimizer.param_groups:
                    assign(group, key, value)

    @torch.no_grad()
    def edit(self, parameters: dict[str, Array]) -> None:
        for path, x in parameters.items():
            if self.request.get("replaces_storage"):
                self.parameters[path].data = self.tensor(x)
            else:
                self.parameters[path].copy_(self.tensor(x))

    def saved(self) -> bytes:
        torch.save(self.optimizer.state_dict(), file := io.BytesIO())
        return file.getvalue()

    def restore(self, saved: bytes) -> None:
        # These bytes were written a moment ago, and may hold classes of the optimizer's own.
        self.optimizer.load_state_dict(torch.load(io.BytesIO(saved), weights_only=False))

    def reload(self) -> None:
        saved, self.optimizer = self.saved(), self.build()
        self.restore(saved)

    def outputs(self) -> Reply:
        return {"parameters": {path: to_numpy(x) for path, x in self.parameters.items()}}


class TorchTarget(Wrapper):
    """Optimizer classes in the style of `torch.optim`. `Wrapper` describes the arguments."""

    version = f"torch {torch.__version__}"
    RUN = TorchRun
    FEATURES: ClassVar = {*FLOATS, *WITH_VIEWS, *INTERVENTIONS, "huge-lists"}

    def start(self, request: Request, keywords: Keywords) -> StatefulRun:
        return self.RUN(request, self.classes[request["rule"]], keywords, self.device)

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
        "NAdam",
        "RAdam",
        "Rprop",
        "ASGD",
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
        target = TorchTarget(classes, "torch", f"torch ({variant})", device, own_defaults=True)
        if "Muon" in classes:
            target.declare({"Muon": {"precision": ["bfloat16-iterations", "16-bit-state"]}})
        target.other_subjects["Clipping"] = target.FEATURES | {"max_grad_norm", "max_grad_value"}
        found.append(target)
    return found
