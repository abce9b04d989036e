"""Plain NumPy functions as a target. docs/checking.md has the convention that they follow."""

import contextlib
import copy
import difflib
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from conformance.protocol import requests
from conformance.protocol.case import Case, Reply, Request
from conformance.targets.arguments import Arguments, named_parameters
from conformance.targets.groups import groups_of
from conformance.targets.probe import find_state, probe_request
from conformance.targets.source import located
from conformance.targets.state import StatefulRun
from conformance.targets.target import CannotRunError
from conformance.targets.wrapper import MATRIX, WITH_VIEWS, Findings, Keywords, Make, Wrapper
from refopt.arrays import FLOATS, Array
from refopt.rule import Rule
from refopt.stepping import unstarted
from refopt.tree_values import has_tree_values

COUNT = "steps taken"  # the target counts, under a key that is in no function's state
# The target does all of this for a function, which sees one array at a time.
FEATURES = {*FLOATS, *WITH_VIEWS, "any-combination", "residual", "maximize"}
FEATURES |= {"initial_accumulator_value"}
MANIFOLDS = {"Euclidean", "Sphere", "PoincareBall", "Lorentz", "Stiefel", "SPD", "c", "k"}
NOT_WRITTEN = "is not written yet"


class FunctionError(Exception):
    """A user's function raised, or returned something that is no parameter."""


@dataclass(frozen=True)
class Call:
    """Copies of what a function was given for one step of one parameter."""

    x: Array
    g: Array
    state: dict[str, Any]
    t: int
    settings: dict[str, Any]


class FunctionRun(StatefulRun):
    def __init__(
        self, request: Request, function: Make, keywords: Keywords, calls: dict[str, Call] | None
    ) -> None:
        super().__init__(request)
        self.calls = calls
        self.function, self.keywords, self.groups = function, keywords, groups_of(request)
        self.named = named_parameters(function)
        self.dtype = np.dtype("float64" if request["dtype"] == "float64" else "float32")
        self.shared_step = requests.rule_of(request).shared_step
        self.rewind()
        self.buffers: dict[str, Array] = {}
        self.counts = dict.fromkeys(self.parameters, 0)
        self.states: dict[str, dict[str, Any]] = {}
        for group in self.groups:
            self.start_states(group.request, group.paths)
        self.waiting = set(self.parameters)

    def start_states(self, request: Request, paths: Iterable[str]) -> None:
        for path in paths:
            rule, x = requests.rule_of(request), self.parameters[path]
            blank = rule.blank_state(x.shape)
            arrays = (rule.init(x) if unstarted(blank) else blank).arrays()
            # So SGD's equations can be written as they stand, even for a momentum of 0.
            arrays = dict.fromkeys(rule.OPTIONAL_ARRAYS, np.zeros(x.shape)) | arrays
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
        # The count comes first, so that no number of the rule's own is mistaken for it.
        return {COUNT: self.counts[path]} | own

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
            paths = [path for path in group.paths if path in step["gradients"]]
            # A state may start from the rate of its parameter's first step, as ASGD's does.
            self.start_states(request, self.waiting.intersection(paths))
            self.waiting.difference_update(paths)
            for path in paths:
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
        if self.calls is not None:
            self.calls.pop(path, None)
            self.calls[path] = copy.deepcopy(
                Call(x, g, self.states[path], self.counts[path], passed)
            )
        try:
            new = self.function(
                x, g, **passed | {k: v for k, v in offered.items() if k in self.named}
            )
        except NotImplementedError as error:
            advice = "Put your code in place of the line that raises NotImplementedError."
            raise FunctionError(f"{name} {NOT_WRITTEN}{self.place()}. {advice}") from error
        except (Exception, SystemExit) as error:
            raise FunctionError(located(error, inspect.getfile(self.function))) from error
        if not isinstance(new, np.ndarray | np.floating | float):
            kind = "None" if new is None else f"a {type(new).__name__}"
            problem = f"must return the new parameter, but returned {kind}"
            raise FunctionError(f"{name} {problem}{self.place()}")
        if np.shape(new) != x.shape:
            problem = f"returned the shape {np.shape(new)} for {x.shape}"
            raise FunctionError(f"{name} {problem}{self.place()}")
        self.parameters[path] = np.asarray(new, self.dtype)

    def place(self) -> str:
        """Where the function is defined, as words that continue a sentence."""
        code = getattr(self.function, "__code__", None)
        return f", in {code.co_filename}, line {code.co_firstlineno}" if code else ""

    def reload(self) -> None:
        self.states = copy.deepcopy(self.states)

    def outputs(self) -> Reply:
        starts = self.request["parameters"].items()
        return {"parameters": {path: self.parameters[path].astype(x.dtype) for path, x in starts}}


class FunctionTarget(Wrapper):
    """Functions such as `adam(x, g, state, t, lr, betas, eps)`, which return the new x."""

    version = f"NumPy {np.__version__}"
    FEATURES: ClassVar = FEATURES | MANIFOLDS
    _calls: dict[str, Call] | None = None

    def start(self, request: Request, keywords: Keywords) -> StatefulRun:
        return FunctionRun(request, self.classes[request["rule"]], keywords, self._calls)

    def latest_calls(self, request: Request) -> dict[str, Call]:
        """Run the request, and return each parameter's last call. One that raised comes last."""
        calls: dict[str, Call] = {}
        self._calls = calls
        try:
            with contextlib.suppress(FunctionError):
                self.run(request)
        finally:
            self._calls = None
        return calls

    def state_keys(self, rule: str) -> dict[str, str]:
        """For each array of the rule's state, the key under which the function keeps it."""
        form = self.findings(rule).state.form
        return form.moments if form else {}

    def lacks(self, case: Case) -> list[str]:
        """A function sees one array at a time, so it cannot sum over several."""
        lacking, tensors = super().lacks(case), case.tensors or case.request.get("parameters", ())
        if not lacking and len(tensors) > 1 and has_tree_values(requests.rule_of(case.request)):
            return ["several-tensors"]
        return lacking

    def _examine(self, name: str) -> Findings:
        """For a rule that sums over all tensors, the trial steps must have only one."""
        found, rule = super()._examine(name), self._declared_rule(name)
        if not (self.state and has_tree_values(rule)):
            return found
        start = partial(self.start, keywords=self._keywords(found.arguments))
        request = probe_request(rule, found.arguments, [MATRIX])
        with self.context(request):
            access = find_state(start, request, self.declaration(name).moments)
        features = (found.features - found.state.features) | access.features
        return Findings(found.arguments, access, features - self.without.get(name, set()))

    def context(self, request: Request) -> contextlib.AbstractContextManager[Any]:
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
