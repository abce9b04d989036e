"""tinygrad's optimizers. They are in no style that refopt wraps, so this is a whole target."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Context, Tensor
from tinygrad.nn import optim

from conformance.protocol.case import Reply, Request
from conformance.protocol.requests import rule_of
from conformance.targets.run import Run
from conformance.targets.target import Target
from refopt.arrays import Array

SETTINGS = {
    "SGD": ["momentum", "nesterov", "weight_decay"],
    "Adam": ["betas", "eps"],
    "AdamW": ["betas", "eps", "weight_decay"],
    "Muon": ["momentum", "nesterov", "weight_decay", "ns_steps", "ns_coefficients"],
}
# With float64 parameters its state stays float32, and bfloat16 needs a recent clang.
FEATURES = ["float32", "float16", "read-state"]
MOMENTS = {"velocity": "b", "exp_avg": "m", "exp_avg_sq": "v"}


def tensor(array: Array) -> Tensor:
    return Tensor(array.astype(np.float32)).cast(array.dtype.name).contiguous().realize()


class TinygradRun(Run):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        settings = {name: getattr(rule_of(request), name) for name in SETTINGS[request["rule"]]}
        if "betas" in settings:
            settings["b1"], settings["b2"] = settings.pop("betas")
        self.parameters = {path: tensor(x) for path, x in request["parameters"].items()}
        self.optimizer = getattr(optim, request["rule"])([*self.parameters.values()], **settings)

    def step(self, learning_rate: float, step: dict[str, Any]) -> dict[str, Array]:
        self.optimizer.lr.assign(Tensor([learning_rate])).realize()
        for path, gradient in step["gradients"].items():
            self.parameters[path].grad = tensor(gradient)
        with Context(TRAINING=1):
            self.optimizer.step()
        return {}

    def outputs(self) -> Reply:
        kept = {ours: getattr(self.optimizer, theirs, []) for ours, theirs in MOMENTS.items()}
        reply: Reply = {"parameters": {}, "state": {}}
        for i, (path, x) in enumerate(self.parameters.items()):
            dtype = self.request["parameters"][path].dtype
            reply["parameters"][path] = x.float().numpy().astype(dtype)
            reply["state"][path] = {name: own[i].numpy() for name, own in kept.items() if own}
        return reply


class Tinygrad(Target):
    name = "tinygrad"
    version = f"tinygrad {version('tinygrad')}"
    declarations = Path(__file__).with_name("tinygrad.toml")
    supports = {  # noqa: RUF012
        rule: [*FEATURES, *names, *["any-rank"] * (rule != "Muon")]
        for rule, names in SETTINGS.items()
    }

    def run(self, request: Request) -> Reply:
        return TinygradRun(request).finish()


target = Tinygrad()
