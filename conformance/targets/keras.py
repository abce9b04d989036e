"""Keras as a target, on NumPy unless KERAS_BACKEND says otherwise. It is judged on trajectories."""

import os
from typing import Any

os.environ.setdefault("KERAS_BACKEND", "numpy")

import keras
import numpy as np

from conformance.protocol import requests
from conformance.protocol.case import Reply, Request
from conformance.targets.run import Run
from conformance.targets.target import Target
from refopt.arrays import Array

RENAMED = {"eps": "epsilon", "alpha": "rho", "decay_rate": "beta_2_decay"}
CLIPPING = {"max_grad_norm": "global_clipnorm", "max_tensor_norm": "clipnorm"}
CLIPPING |= {"max_grad_value": "clipvalue"}
FEATURES = {"float32", "bfloat16", "float16", "any-rank", "reload", "missing-gradient"}
SETTINGS = {
    "SGD": {"momentum", "nesterov"},
    "RMSprop": {"alpha", "eps", "momentum", "centered"},
    "Adam": {"betas", "eps", "amsgrad"},
    "AdamW": {"betas", "eps", "amsgrad"},
    "Adamax": {"betas", "eps"},
    "Adagrad": {"eps", "initial_accumulator_value"},
    "AdaDelta": {"rho", "eps"},
    "Lion": {"betas"},
    "Adafactor": {"eps", "decay_rate", "clip_threshold", "relative_step"},
    "Muon": {"momentum", "nesterov", "ns_steps", "ns_coefficients"},
}


class KerasRun(Run):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.parameters = {
            path: keras.Variable(x.copy(), dtype=x.dtype.name, name=path)
            for path, x in request["parameters"].items()
        }
        self.optimizer = self.build()

    def build(self) -> Any:
        rule, given = self.request["rule"], requests.given_settings(self.request)
        if "betas" in given:
            given["beta_1"], given["beta_2"] = given.pop("betas")
        if "ns_coefficients" in given:
            given["muon_a"], given["muon_b"], given["muon_c"] = given.pop("ns_coefficients")
        if rule == "Adafactor" and "eps" in given:
            given["epsilon_1"], given["epsilon_2"] = given.pop("eps")
        arguments = {RENAMED.get(name, name): value for name, value in given.items()}
        clipping = self.request["clipping"] or {}
        arguments |= {name: clipping.get(ours) for ours, name in CLIPPING.items()}
        optimizer = getattr(keras.optimizers, rule.replace("Delta", "delta"))(**arguments)
        optimizer.build(list(self.parameters.values()))
        return optimizer

    def step(self, learning_rate: float, step: dict[str, Any]) -> dict[str, Array]:
        self.optimizer.learning_rate = learning_rate
        gradients = requests.gradients_of(step, lambda g: keras.ops.convert_to_tensor(g.copy()))
        self.optimizer.apply(list(gradients.values()), [self.parameters[k] for k in gradients])
        return {path: np.asarray(g) for path, g in gradients.items()}

    def reload(self) -> None:
        saved: dict[str, Any] = {}
        self.optimizer.save_own_variables(saved)
        self.optimizer = self.build()
        self.optimizer.load_own_variables(saved)

    def outputs(self) -> Reply:
        return {"parameters": {path: np.asarray(x.value) for path, x in self.parameters.items()}}


class KerasTarget(Target):
    name = like = "keras"
    version = f"Keras {keras.__version__} on {keras.backend.backend()}"

    def __init__(self) -> None:
        supports = {rule: FEATURES | names | {"weight_decay"} for rule, names in SETTINGS.items()}
        supports["Muon"].remove("any-rank")  # it gives other ranks to AdamW
        self.supports = supports | {"Clipping": FEATURES | CLIPPING.keys()}

    def run(self, request: Request) -> Reply:
        with np.errstate(all="ignore"):
            return KerasRun(request).finish()


def targets(device: str | None) -> list[Target]:
    """The one variant."""
    target = KerasTarget()
    target.require_device(device)
    return [target]
