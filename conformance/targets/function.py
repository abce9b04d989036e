"""Plain NumPy functions as a target. docs/checking.md has the convention that they follow."""

import copy
import difflib
import inspect
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import numpy as np

from conformance.protocol import requests
from conformance.protocol.case import Case, Reply, Request
from conformance.targets.arguments import Arguments, named_parameters
from conformance.targets.groups import groups_of
from conformance.targets.source import located
from conformance.targets.state import StatefulRun
from conformance.targets.target import CannotRunError
from conformance.targets.wrapper import WITH_VIEWS, Keywords, Make, Wrapper
from refopt.arrays import FLOATS, Array
from refopt.rule import Rule
from refopt.stepping import unstarted
from refopt.tree_values import has_tree_values

COUNT = "steps taken"  # the target counts, under a key that is in no function's state
# The target does all of this for a function, which sees one array at a time.
FEATURES = {*FLOATS, *WITH_VIEWS, "any-combination", "residual", "maximize"}
FEATURES |= {"initial_accumulator_value"}
MANIFOLDS = {"Euclidean", "Sphere", "PoincareBall", "Lorentz", "Stiefel", "SPD", "c", "k"}


class FunctionError(Exception):
    """A user's function raised, or returned something that is no parameter."""


class FunctionRun(StatefulRun):
    def __init__(self, request: Request, function: Make, keywords: Keywords) -> None:
        super().__init__(request)
        self.function, self.keywords, self.groups = function, keywords, groups_of(request)
        self.named = named_parameters(function)
        self.dtype = np.dtype("float64" if request["dtype"] == "float64" else "float32")
        self.shared_step = requests.rule_of(request).shared_step
        self.rewind()
        self.buffers: dict[str, Array] = {}
        self.counts = dict.fromkeys(self.parameters, 0)
        self.states: dict[str, dict[str, Any]] = {}
        for group in self.groups:
            rule = requests.rule_of(group.request)
            for path in group.paths:
                x = self.parameters[path]
                blank = rule.blank_state(x.shape)
                arrays = (rule.init(x) if unstarted(blank) else blank).arrays()
                self.states[path] = {name: self.widened(a) for name, a in arrays.items()}

    def widened(self, array: Array) -> Array:
        return np.array(array, self.dtype)

    def rewind(self) -> None:
        self.parameters = {
            path: self.laid_out("parameters", x, self.widened)
            for path, x in self.request["parameters"].items()
        }

    def kept(self, path: str) -> dict[str, Any]:
        numeric = np.ndarray | np.number | int | float
        own = {str(k): v for k, v in self.states[path].items() if isinstance(v, numeric)}
        return own | {COUNT: self.counts[path]}

    def put(self, path: str, key: str, values: Array) -> None:
        if values.dtype.kind != "i":
            shape = np.shape(self.states[path].get(key, values))
            self.states[path][key] = self.widened(values).reshape(shape)
        elif key == COUNT:
            self.counts[path] = values.item()
        else:
            self.states[path][key] = values.item()

    def step(self, learning_rate: float, step: dict[str, Any]) -> dict[str, Array]:
        shared = max(self.counts.values()) + 1
        for group in self.groups:
            rate = {"learning_rate": learning_rate * group.lr_scale}
            request = group.request | {"settings": group.request["settings"] | rate}
            passed = self.keywords(request | {"maximize": False})
            for path in filter(step["gradients"].__contains__, group.paths):
                self.counts[path] = shared if self.shared_step else self.counts[path] + 1
                if self.parameters[path].size:
                    self.update(path, self.gradient(path, step["gradients"][path]), passed)
        return {}

    def gradient(self, path: str, values: Array) -> Array:
        values = np.asarray(-values) if self.request.get("maximize") else values
        g = self.laid_out("gradients", values, self.widened)
        if self.request.get("reuses_gradients"):
            np.copyto(buffer := self.buffers.setdefault(path, g), g)
            return buffer
        return g

    def update(self, path: str, g: Array, passed: dict[str, Any]) -> None:
        x, name = self.parameters[path], getattr(self.function, "__name__", "the function")
        offered = {"state": self.states[path], "t": self.counts[path]}
        try:
            new = self.function(
                x, g, **passed | {k: v for k, v in offered.items() if k in self.named}
            )
        except (Exception, SystemExit) as error:
            raise FunctionError(located(error, inspect.getfile(self.function))) from error
        if not isinstance(new, np.ndarray | np.floating | float):
            kind = "None" if new is None else f"a {type(new).__name__}"
            raise FunctionError(f"{name} must return the new parameter, but returned {kind}")
        if np.shape(new) != x.shape:
            raise FunctionError(f"{name} returned the shape {np.shape(new)} for {x.shape}")
        self.parameters[path] = np.asarray(new, self.dtype)

    def reload(self) -> None:
        self.states = copy.deepcopy(self.states)

    def outputs(self) -> Reply:
        starts = self.request["parameters"].items()
        return {"parameters": {path: self.parameters[path].astype(x.dtype) for path, x in starts}}


class FunctionTarget(Wrapper):
    """Functions such as `adam(x, g, state, t, lr, betas, eps)`, which return the new x."""

    version = f"NumPy {np.__version__}"
    FEATURES: ClassVar = FEATURES | MANIFOLDS

    def start(self, request: Request, keywords: Keywords) -> StatefulRun:
        return FunctionRun(request, self.classes[request["rule"]], keywords)

    def lacks(self, case: Case) -> list[str]:
        """A function sees one array at a time, so it cannot sum over several."""
        lacking, tensors = super().lacks(case), case.tensors or case.request.get("parameters", ())
        if not lacking and len(tensors) > 1 and has_tree_values(requests.rule_of(case.request)):
            return ["several-tensors"]
        return lacking

    def context(self, request: Request) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")

    def arguments_of(self, rule: Rule[Any]) -> Arguments:
        """Also raise unless the function can be called by the convention."""
        name, arguments = type(rule).__name__, super().arguments_of(rule)
        parameters = list(inspect.signature(self.classes[name]).parameters.values())
        form = f"{name.lower()}(x, g, state, t, lr, ...)"
        taken = {"state", "t", *(theirs for names in arguments.values() for theirs in names)}
        if len(parameters) < 2 or taken & {parameter.name for parameter in parameters[:2]}:
            raise CannotRunError(f"the parameter and the gradient must come first, as in {form}")
        known = ["state", "t", "lr", *rule.settings()]
        for parameter in parameters[2:]:
            needed = (
                parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
            )
            if needed and parameter.name not in taken:
                close = difflib.get_close_matches(parameter.name, known, n=1)
                hint = (
                    f"Did you mean {close[0]}?" if close else f"See: refopt explain {name.lower()}"
                )
                raise CannotRunError(f"{name} has no setting {parameter.name!r}. {hint}")
        if "learning_rate" not in arguments:
            raise CannotRunError(f"the function needs the learning rate, as in {form}")
        if hasattr(rule, "manifold") and "manifold" not in arguments:
            raise CannotRunError(f"a function for {name} needs the argument manifold")
        return arguments
