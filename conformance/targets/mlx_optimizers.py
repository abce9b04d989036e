"""`mlx.optimizers`, or any optimizer class in its style, as a target."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
import mlx.optimizers
from mlx.utils import tree_map

from conformance.protocol import requests
from conformance.protocol.case import Reply, Request
from conformance.targets.mlx_device import choose_device, full_products
from conformance.targets.run import Run
from conformance.targets.target import Target
from mlx_backend.kernels.dtypes import from_numpy, to_numpy
from refopt.arrays import Array
from refopt.rule import rule_named, rules

FEATURES = {"float32", "bfloat16", "float16", "any-rank", "reload", "missing-gradient"}


class MLXRun(Run):
    def __init__(self, request: Request, make: Callable[..., Any]) -> None:
        super().__init__(request)
        self.make = lambda: make(**requests.given_settings(request))
        self.optimizer = self.make()
        self.parameters = {
            path: self.laid_out("parameters", x, from_numpy)
            for path, x in request["parameters"].items()
        }
        self.optimizer.init(self.parameters)

    def step(self, learning_rate: float, step: dict[str, Any]) -> dict[str, Array]:
        self.optimizer.learning_rate = learning_rate
        given = requests.gradients_of(step, lambda g: self.laid_out("gradients", g, from_numpy))
        gradients = given
        if clipping := self.request["clipping"]:
            gradients, _ = mlx.optimizers.clip_grad_norm(given, clipping["max_grad_norm"])
        self.parameters |= self.optimizer.apply_gradients(gradients, self.parameters)
        return tree_map(to_numpy, given)

    def reload(self) -> None:
        saved, self.optimizer = tree_map(mx.array, self.optimizer.state), self.make()
        self.optimizer.state = saved

    def outputs(self) -> Reply:
        return {"parameters": tree_map(to_numpy, self.parameters)}


class MLXTarget(Target):
    """Optimizer classes in the style of `mlx.optimizers`, judged on their trajectories.

    Args:
        classes: By the name of the rule that each implements. Cases use the hyperparameters that
            its constructor names.
    """

    version = f"MLX {mx.__version__}"  # type: ignore[attr-defined]

    def __init__(
        self,
        classes: Mapping[str, Callable[..., Any]],
        like: str | None = None,
        name: str = "custom",
        device: str | None = None,
    ) -> None:
        self.classes = {rule_named(rule).__name__: make for rule, make in classes.items()}
        self.name, self.like, (self.place, self.device) = name, like, choose_device(device)
        self.supports: dict[str, set[str]] = {
            rule: FEATURES | set(inspect.signature(make).parameters)
            for rule, make in self.classes.items()
        }

    def run(self, request: Request) -> Reply:
        with mx.stream(self.place), full_products():
            return MLXRun(request, self.classes[request["rule"]]).finish()


def targets(device: str | None) -> list[Target]:
    """MLX's own classes."""
    classes = {rule: getattr(mlx.optimizers, rule) for rule in rules().keys() & dir(mlx.optimizers)}
    target = MLXTarget(classes, "mlx", "mlx.optimizers", device)
    target.supports["Clipping"] = FEATURES | {"max_grad_norm"}
    return [target]
