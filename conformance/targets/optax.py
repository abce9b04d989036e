"""optax as a target. It is judged on its trajectories."""

from typing import Any

import jax
import numpy as np
import optax

from conformance.protocol import requests
from conformance.protocol.case import Reply, Request
from conformance.targets.run import Run
from conformance.targets.target import CannotRunError, Target
from refopt.arrays import FLOATS, Array

# For each rule, our names for the arguments that optax has, and its own.
ARGUMENTS = {
    "SGD": {"momentum": "momentum", "nesterov": "nesterov"},
    "RMSprop": {"alpha": "decay", "eps": "eps", "centered": "centered", "momentum": "momentum"},
    "Adam": {"betas": "", "eps": "eps", "amsgrad": ""},
    "AdamW": {"betas": "", "eps": "eps", "weight_decay": "weight_decay"},
    "Adamax": {"betas": "", "eps": "eps"},
    "Adagrad": {"eps": "eps", "initial_accumulator_value": "initial_accumulator_value"},
    "AdaDelta": {"rho": "rho", "eps": "eps", "weight_decay": "weight_decay"},
    "Lion": {"betas": "", "weight_decay": "weight_decay"},
    "Adafactor": {
        "eps": "",
        "decay_rate": "",
        "clip_threshold": "clipping_threshold",
        "beta_1": "momentum",
        "weight_decay": "weight_decay_rate",
        "scale_parameter": "multiply_by_parameter_scale",
        "min_dim_to_factor": "min_dim_size_to_factor",
    },
    "Muon": {
        "momentum": "beta",
        "eps": "eps",
        "weight_decay": "weight_decay",
        "nesterov": "nesterov",
        "ns_steps": "ns_steps",
        "ns_coefficients": "ns_coeffs",
    },
}


def transformation(request: Request, learning_rate: float) -> Any:
    """The optax optimizer for a request. Its state does not depend on the rate."""
    rule, given = request["rule"], requests.given_settings(request)
    arguments = {
        name: given[ours] for ours, name in ARGUMENTS[rule].items() if name and ours in given
    }
    if "betas" in given:
        arguments["b1"], arguments["b2"] = given["betas"]
    if rule == "Adafactor":
        settings = request["settings"]
        arguments |= {"eps": settings["eps"][0], "decay_rate": -settings["decay_rate"]}
        arguments["dtype_momentum"] = "float64" if request["dtype"] == "float64" else "float32"
    home = optax.contrib if rule == "Muon" else optax
    update = getattr(home, "amsgrad" if given.get("amsgrad") else rule.lower())
    chain = [update(learning_rate, **arguments)]
    if clipping := request["clipping"]:
        by_norm, by_value = clipping["max_grad_norm"], clipping["max_grad_value"]
        chain.insert(0, optax.clip_by_global_norm(by_norm) if by_norm else optax.clip(by_value))
    return optax.chain(*chain)


class OptaxRun(Run):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.parameters = jax.tree.map(jax.numpy.asarray, request["parameters"])
        self.state = transformation(request, 1.0).init(self.parameters)

    def step(self, learning_rate: float, step: dict[str, Any]) -> dict[str, Array]:
        gradients = jax.tree.map(jax.numpy.asarray, step["gradients"])
        update = transformation(self.request, learning_rate).update
        updates, self.state = update(gradients, self.state, self.parameters)
        self.parameters = optax.apply_updates(self.parameters, updates)
        return jax.tree.map(np.asarray, gradients)

    def reload(self) -> None:
        self.state = jax.tree.map(jax.numpy.asarray, jax.device_get(self.state))

    def outputs(self) -> Reply:
        return {"parameters": jax.tree.map(np.asarray, self.parameters)}


class OptaxTarget(Target):
    name = like = "optax"
    version = f"optax {optax.__version__}, JAX {jax.__version__}"

    def __init__(self, device: str | None) -> None:
        try:
            self.place = jax.devices(device)[0]
        except RuntimeError as error:
            raise CannotRunError(f"JAX cannot use the device {device}: {error}") from None
        self.device = self.place.platform
        features = {*FLOATS, "reload", "any-rank"}
        supports = {rule: features | names.keys() for rule, names in ARGUMENTS.items()}
        supports["Muon"].remove("any-rank")  # it gives other ranks to Adam
        self.supports = supports | {"Clipping": features | {"max_grad_norm", "max_grad_value"}}

    def run(self, request: Request) -> Reply:
        wide, precision = request["dtype"] == "float64", jax.default_matmul_precision("highest")
        with jax.enable_x64(wide), jax.default_device(self.place), precision:
            return OptaxRun(request).finish()


def targets(device: str | None) -> list[Target]:
    """The one variant."""
    return [OptaxTarget(device)]
