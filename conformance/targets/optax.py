"""optax as a target."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import numpy as np
import optax

from conformance.protocol import requests
from conformance.protocol.case import Reply, Request
from conformance.targets.arguments import Arguments
from conformance.targets.groups import groups_of
from conformance.targets.state import StatefulRun
from conformance.targets.target import CannotRunError, Target
from conformance.targets.wrapper import Keywords, Wrapper
from refopt.arrays import FLOATS, Array
from refopt.rule import Rule

DECAY = {"weight_decay": "weight_decay"}
IN_CONTRIB = {"Muon": "muon", "AdEMAMix": "ademamix", "Prodigy": "prodigy"}
IN_CONTRIB |= {"ScheduleFreeAdamW": "schedule_free_adamw"}
# For each rule, our names for the arguments that optax has, and its own.
ARGUMENTS = {
    "SGD": {"momentum": "momentum", "nesterov": "nesterov"},
    "RMSprop": {"alpha": "decay", "eps": "eps", "centered": "centered", "momentum": "momentum"},
    "Adam": {"betas": "", "eps": "eps", "amsgrad": ""},
    "AdamW": {"betas": "", "eps": "eps", "weight_decay": "weight_decay"},
    "NAdam": {"betas": "", "eps": "eps", "weight_decay": "weight_decay"},
    "RAdam": {"betas": "", "eps": "eps"},
    "Rprop": {"etas": "", "step_sizes": ""},
    "LAMB": {"betas": "", "eps": "eps", "weight_decay": "weight_decay"},
    "LARS": {k: k for k in ("momentum", "weight_decay", "trust_coefficient", "eps", "nesterov")},
    "Adamax": {"betas": "", "eps": "eps"},
    "Adagrad": {"eps": "eps", "initial_accumulator_value": "initial_accumulator_value"},
    "AdaDelta": {"rho": "rho", "eps": "eps", "weight_decay": "weight_decay"},
    "Lion": {"betas": "", "weight_decay": "weight_decay"},
    "AdaBelief": {"betas": "", "eps": "eps", "eps_root": "eps_root", **DECAY},
    "Adan": {"betas": "", "eps": "eps", "eps_root": "eps_root", **DECAY},
    "AdEMAMix": {"betas": "", "alpha": "alpha", "eps": "eps", **DECAY},
    "ScheduleFreeAdamW": {"betas": "", "eps": "eps", "weight_lr_power": "weight_lr_power", **DECAY},
    "Prodigy": {"d0": "estim_lr0", "d_coef": "estim_lr_coef", **DECAY}
    | {name: name for name in ("betas", "beta3", "eps", "safeguard_warmup")},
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


def update_rule(request: Request, learning_rate: float) -> Any:
    """The optax optimizer for one group. Only Rprop's first state depends on the rate."""
    rule, given = request["rule"], requests.given_settings(request)
    arguments = {
        name: given[ours] for ours, name in ARGUMENTS[rule].items() if name and ours in given
    }
    if "betas" in given and "betas" not in arguments:
        arguments |= zip(("b1", "b2", "b3"), given["betas"], strict=False)
    if rule == "NAdam" and "weight_decay" in given:
        return optax.nadamw(learning_rate, **arguments)
    if rule == "Rprop":
        numbers = (*request["settings"]["etas"], *request["settings"]["step_sizes"])
        return optax.rprop(learning_rate, *numbers)
    if rule == "Adafactor":
        settings = request["settings"]
        arguments |= {"eps": settings["eps"][0], "decay_rate": -settings["decay_rate"]}
        arguments["dtype_momentum"] = "float64" if request["dtype"] == "float64" else "float32"
    if rule in IN_CONTRIB:
        return getattr(optax.contrib, IN_CONTRIB[rule])(learning_rate, **arguments)
    update = getattr(optax, "amsgrad" if given.get("amsgrad") else rule.lower())
    return update(learning_rate, **arguments)


def transformation(request: Request, learning_rate: float) -> Any:
    """Clipping, and then each group's optimizer."""
    groups = dict(enumerate(groups_of(request)))
    updates = {i: update_rule(g.request, learning_rate * g.lr_scale) for i, g in groups.items()}
    labels = {path: i for i, group in groups.items() for path in group.paths}
    chain = [optax.partition(updates, labels) if len(groups) > 1 else updates[0]]
    if clipping := request["clipping"]:
        by_norm, by_value = clipping["max_grad_norm"], clipping["max_grad_value"]
        chain.insert(0, optax.clip_by_global_norm(by_norm) if by_norm else optax.clip(by_value))
    return optax.chain(*chain)


class OptaxRun(StatefulRun):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.rewind()
        rate = request["settings"]["learning_rate"]
        self.state = transformation(request, rate).init(self.parameters)

    def rewind(self) -> None:
        self.parameters = jax.tree.map(jax.numpy.asarray, self.request["parameters"])

    def key_of(self, path: str, place: tuple[Any, ...]) -> str | None:
        """The field of the state that a leaf is in, unless the leaf is another parameter's."""
        if not isinstance(place[-1], jax.tree_util.DictKey):
            return f"optimizer.{getattr(place[-1], 'name', '')}"
        return place[-2].name if place[-1].key == path else None

    def kept(self, path: str) -> dict[str, Any]:
        leaves = jax.tree.leaves_with_path(self.state)
        return {key: leaf for place, leaf in leaves if (key := self.key_of(path, place))}

    def put(self, path: str, key: str, values: Array) -> None:
        def replaced(place: tuple[Any, ...], leaf: Any) -> Any:
            if self.key_of(path, place) != key:
                return leaf
            return jax.numpy.asarray(values, leaf.dtype).reshape(leaf.shape)

        self.state = jax.tree.map_with_path(replaced, self.state)

    def step(self, learning_rate: float, step: dict[str, Any]) -> dict[str, Array]:
        gradients = jax.tree.map(jax.numpy.asarray, step["gradients"])
        update = transformation(self.request, learning_rate).update
        updates, self.state = update(gradients, self.state, self.parameters)
        self.parameters = optax.apply_updates(self.parameters, updates)
        return jax.tree.map(np.asarray, gradients)

    def reload(self) -> None:
        saved = pickle.dumps(jax.device_get(jax.tree.leaves(self.state)))
        fresh = jax.tree.structure(transformation(self.request, 1.0).init(self.parameters))
        self.state = jax.tree.unflatten(fresh, map(jax.numpy.asarray, pickle.loads(saved)))

    def outputs(self) -> Reply:
        return {"parameters": jax.tree.map(np.asarray, self.parameters)}


class OptaxTarget(Wrapper):
    version = f"optax {optax.__version__}, JAX {jax.__version__}"
    FEATURES: ClassVar = {*FLOATS, "reload", "any-rank", "groups", "empty-tensor", "mixed-dtypes"}
    reads_names = ("moments",)

    def __init__(self, device: str | None) -> None:
        try:
            self.place = jax.devices(device)[0]
        except RuntimeError as error:
            raise CannotRunError(f"JAX cannot use the device {device}: {error}") from None
        self.device = self.place.platform
        rules = dict.fromkeys(ARGUMENTS, update_rule)
        # Its Muon gives other ranks to Adam, and its Adafactor factors other shapes than ours.
        without = {"Muon": ["any-rank"], "Adafactor": ["set-state"]}
        without["Prodigy"] = ["groups"]  # each part of a partition would have a d of its own
        super().__init__(rules, "optax", "optax", without=without)
        self.other_subjects["Clipping"] = self.FEATURES | {"max_grad_norm", "max_grad_value"}

    def arguments_of(self, rule: Rule[Any]) -> Arguments:
        return {ours: (theirs,) for ours, theirs in ARGUMENTS[type(rule).__name__].items()}

    def start(self, request: Request, keywords: Keywords) -> StatefulRun:
        return OptaxRun(request)

    @contextlib.contextmanager
    def context(self, request: Request) -> Iterator[None]:
        wide, precision = request["dtype"] == "float64", jax.default_matmul_precision("highest")
        with jax.enable_x64(wide), jax.default_device(self.place), precision:
            yield


def targets(device: str | None) -> list[Target]:
    """The one variant."""
    return [OptaxTarget(device)]
