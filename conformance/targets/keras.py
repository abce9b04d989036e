"""Keras as a target, on NumPy unless KERAS_BACKEND says otherwise."""

import contextlib
import os
import pickle
from typing import Any, ClassVar

os.environ.setdefault("KERAS_BACKEND", "numpy")

import keras
import numpy as np

from conformance.protocol import requests
from conformance.protocol.case import Reply, Request
from conformance.targets.arguments import Arguments, named_parameters, spellings
from conformance.targets.state import StatefulRun
from conformance.targets.target import Target
from conformance.targets.wrapper import Keywords, Make, Wrapper
from refopt.arrays import Array
from refopt.rule import Rule

CLIPPING = {"max_grad_norm": "global_clipnorm", "max_tensor_norm": "clipnorm"}
CLIPPING |= {"max_grad_value": "clipvalue"}
SETTINGS = {
    "SGD": {"momentum", "nesterov"},
    "RMSprop": {"alpha", "eps", "momentum", "centered"},
    "Adam": {"betas", "eps", "amsgrad"},
    "AdamW": {"betas", "eps", "amsgrad"},
    "NAdam": {"betas", "eps"},
    "LAMB": {"betas", "eps"},
    "Adamax": {"betas", "eps"},
    "Adagrad": {"eps", "initial_accumulator_value"},
    "AdaDelta": {"rho", "eps"},
    "Lion": {"betas"},
    "ScheduleFreeAdamW": {"betas", "eps", "warmup_steps"},
    "Adafactor": {"eps", "decay_rate", "clip_threshold", "relative_step"},
    "Muon": {"momentum", "nesterov", "ns_steps", "ns_coefficients"},
}


class KerasRun(StatefulRun):
    def __init__(self, request: Request, make: Make, keywords: Keywords) -> None:
        super().__init__(request)
        self.make, self.keywords = make, keywords
        self.parameters = {
            path: keras.Variable(x.copy(), dtype=x.dtype.name, name=path)
            for path, x in request["parameters"].items()
        }
        self.optimizer = self.build()

    def build(self) -> Any:
        clipping = self.request["clipping"] or {}
        limits = {name: clipping.get(ours) for ours, name in CLIPPING.items()}
        optimizer = self.make(**self.keywords(self.request), **limits)
        optimizer.build(list(self.parameters.values()))
        return optimizer

    def kept(self, path: str) -> dict[str, Any]:
        kept = {"optimizer.iterations": self.optimizer.variables[0]}
        for variable in self.optimizer.variables:
            owner, _, name = variable.name.partition("_")
            if owner == path:
                # Adafactor names its variables after the parameter alone.
                kept[name or f"variable {len(kept)}"] = variable
        return kept

    def as_array(self, value: Any) -> Array:
        return np.array(value.value)

    def put(self, path: str, key: str, values: Array) -> None:
        variable = self.kept(path)[key]
        variable.assign(values.astype(variable.dtype).reshape(variable.shape))

    def rewind(self) -> None:
        for path, x in self.request["parameters"].items():
            self.parameters[path].assign(x.copy())

    def step(self, learning_rate: float, step: dict[str, Any]) -> dict[str, Array]:
        self.optimizer.learning_rate = learning_rate
        gradients = requests.gradients_of(step, lambda g: keras.ops.convert_to_tensor(g.copy()))
        self.optimizer.apply(list(gradients.values()), [self.parameters[k] for k in gradients])
        return {path: np.asarray(g) for path, g in gradients.items()}

    def reload(self) -> None:
        saved: dict[str, Any] = {}
        self.optimizer.save_own_variables(saved)
        self.optimizer = self.build()
        self.optimizer.load_own_variables(pickle.loads(pickle.dumps(saved)))

    def outputs(self) -> Reply:
        return {"parameters": {path: np.asarray(x.value) for path, x in self.parameters.items()}}


class KerasTarget(Wrapper):
    version = f"Keras {keras.__version__} on {keras.backend.backend()}"
    FEATURES: ClassVar = {"float32", "bfloat16", "float16", "any-rank", "reload"}
    FEATURES |= {"missing-gradient", "empty-tensor", "mixed-dtypes"}
    reads_names = ("moments",)

    def arguments_of(self, rule: Rule[Any]) -> Arguments:
        name = type(rule).__name__
        named = named_parameters(self.classes[name]).keys()
        return {
            setting: next(n for n in spellings(setting, getattr(rule, setting)) if named >= set(n))
            for setting in (*SETTINGS[name], "learning_rate", "weight_decay")
        }

    def start(self, request: Request, keywords: Keywords) -> StatefulRun:
        return KerasRun(request, self.classes[request["rule"]], keywords)

    def context(self, request: Request) -> contextlib.AbstractContextManager[Any]:
        return np.errstate(all="ignore")


def targets(device: str | None) -> list[Target]:
    """The one variant."""
    by_name = {name.lower(): kind for name, kind in vars(keras.optimizers).items()}
    classes = {rule: by_name[rule.lower()] for rule in SETTINGS}
    without = {"Muon": ["any-rank"]}  # it gives other ranks to AdamW
    without["NAdam"] = ["missing-gradient"]  # all its parameters share one product of the mu
    # Its average also counts the steps in which a parameter had no gradient.
    without["ScheduleFreeAdamW"] = ["missing-gradient"]
    target = KerasTarget(classes, "keras", "keras", device, own_defaults=True, without=without)
    target.other_subjects["Clipping"] = target.FEATURES | CLIPPING.keys()
    return [target]
