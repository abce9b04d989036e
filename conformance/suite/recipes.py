"""Builds the inputs of cases, from seeds that depend only on their ids."""

import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.protocol.requests import settings_of
from refopt.arrays import Array, Shape
from refopt.tree_values import totals_by_rule

RATE = 1 / 4


def generator(id: str) -> np.random.Generator:
    """The random numbers of a case."""
    return np.random.default_rng(zlib.crc32(id.encode()))


def ordinary(rng: np.random.Generator, shape: Shape) -> Array:
    """Numbers of either sign between 1/4 and 5/4 in magnitude."""
    return np.asarray(rng.uniform(0.25, 1.25, shape) * rng.choice([-1, 1], shape))


def slug(name: str) -> str:
    """ "RiemannianAdam" as "riemannian-adam"."""
    return re.sub(r"(?<=Riemannian)|(?<=Poincare)", "-", name).lower()


def option_names(names: Iterable[str]) -> str:
    """Settings' names as part of an id."""
    return "-".join(names).replace("_", "-")


def manifold_needs(manifold: refopt.Manifold) -> list[str]:
    """The manifold's name, and the settings in which it is not the default one."""
    if isinstance(manifold, refopt.Product):
        return sorted({"Product", *(n for m, _ in manifold.factors for n in manifold_needs(m))})
    return [type(manifold).__name__, *manifold.non_defaults()]


@dataclass(frozen=True)
class Recipes:
    """Makes cases for one rule.

    Attributes:
        exaggerated: Hyperparameters so large that every term shows, and exact in any dtype.
        shape: That of the parameter, unless a case says otherwise.
        reads_rate_once: The rate only starts the state, as in Rprop, so no later rate acts.
        default_rate: A rate at which the steps show with the default hyperparameters.
        default_size: The size of the parameters in those cases. Small ones show small steps.
    """

    kind: type[refopt.Rule[Any]]
    exaggerated: dict[str, Any] = field(default_factory=dict)
    shape: Shape = (3, 5)
    subject: str | None = None
    reads_rate_once: bool = False
    default_rate: float = 0.05
    default_size: float = 1.0

    def case(
        self,
        name: str,
        catches: str,
        *,
        defaults: bool = False,
        dtype: str = "float32",
        shapes: Sequence[Shape] = (),
        x: Any = None,
        g: Any = None,
        steps: int = 1,
        t: int = 1,
        rate: float = RATE,
        clipping: refopt.Clipping | None = None,
        transposed: str | None = None,
        joins: int = 0,
        reloads: int | None = None,
        rough: bool = False,
        evaluates: bool = False,
        needs: Sequence[str] = (),
        exact: Sequence[str] = (),
        omitted: Sequence[str] = (),
        **settings: Any,
    ) -> Case:
        """A case of `steps` steps, of which the first is number t, from a recorded state if t > 1.

        Gradients fall from step to step. From 12 steps on, the rate changes on the way.

        Args:
            catches: The ids of the mistakes that it rejects, separated by spaces.
            defaults: Start from the default hyperparameters and not the exaggerated ones.
            x: The parameter, if it is not to be random.
            g: The gradient of every step, likewise.
            joins: The last parameter has no gradient before the step with this index.
            rough: Gradients rise and fall, a third of their elements is zero, and so is the rate
                in every fourth step, the first included unless the rule `reads_rate_once`.
            evaluates: Also check `evaluation_parameters` after the last step.
            reloads: The state is saved and loaded before the step with this index.
        """
        subject = self.subject or self.kind.__name__
        id = f"{slug(subject)}/{name}"
        given: dict[str, Any] = (
            {"learning_rate": rate} | ({} if defaults else self.exaggerated) | settings
        )
        rule, rng, rate = self.kind(**given), generator(id), given["learning_rate"]
        shapes = shapes or [self.shape if x is None else np.shape(x)]
        names = ["w"] if len(shapes) == 1 else [f"w{i}" for i in range(len(shapes))]
        size = self.default_size if defaults else 1.0
        parameters = {
            name: np.asarray(size * _start(rule, rng, shape) if x is None else x, float)
            for name, shape in zip(names, shapes, strict=True)
        }

        def gradient(shape: Shape, size: Any) -> Any:
            if isinstance(g, dict):
                return g | {"values": g["values"].astype(dtype)}
            if rough:
                size = rng.choice([1 / 8, 1, 4]) * rng.choice([0, 1, 1], shape)
            return np.asarray(size * ordinary(rng, shape) if g is None else g, float).astype(dtype)

        state = _recorded_state(rule, parameters, rng, t, dtype) if t > 1 else None
        rates = [rate / 4 if steps >= 12 and i >= steps // 2 else rate for i in range(steps)]
        for i in range(4 * self.reads_rate_once, steps, 4) if rough else ():
            rates[i] = 0
        request = {
            "kind": "steps",
            "rule": self.kind.__name__,
            "settings": settings_of(rule),
            "given": sorted(given),
            "clipping": clipping and settings_of(clipping),
            "dtype": dtype,
            "transposed": transposed,
            "parameters": {name: value.astype(dtype) for name, value in parameters.items()},
            "state": state,
            "steps": [
                {
                    "learning_rate": float(rates[i]),
                    "reload": i == reloads,
                    "gradients": {
                        name: gradient(parameters[name].shape, 0.75**i)
                        for name in (names[:-1] if i < joins else names)
                    },
                }
                for i in range(steps)
            ],
        } | ({"evaluates": True} if evaluates else {})
        features = {
            "evaluation": evaluates,
            "set-state": state,
            "missing-gradient": joins,
            "reload": reloads,
            "row-gradient": isinstance(g, dict),
        }
        wanted = [dtype, *needs, *(feature for feature, used in features.items() if used)]
        wanted += given.keys() - {"learning_rate", "manifold"}
        wanted += manifold_needs(given["manifold"]) if "manifold" in given else []
        wanted += [k for k, v in clipping.non_defaults().items() if v] if clipping else []
        return Case(id, subject, catches.split(), sorted(wanted), request, [*exact], [*omitted])

    def on(self, manifold: refopt.Manifold, shape: Shape) -> "Recipes":
        """The same recipes on a manifold."""
        return replace(self, exaggerated=self.exaggerated | {"manifold": manifold}, shape=shape)

    @property
    def manifold_setting(self) -> dict[str, Any]:
        """The manifold, as a setting for a case that otherwise starts from the defaults."""
        return {name: value for name, value in self.exaggerated.items() if name == "manifold"}


def call(
    id: str,
    subject: str,
    catches: str,
    function: str,
    arguments: dict[str, Any],
    settings: dict[str, Any] | None = None,
    needs: Sequence[str] = (),
    dtype: str = "float32",
) -> Case:
    """A case that calls one function."""
    arrays = {name: np.asarray(value) for name, value in arguments.items()}
    request = {
        "kind": "call",
        "function": function,
        "settings": refopt.into_item(settings or {}),
        "dtype": dtype,
        "arguments": {k: a.astype(dtype) if a.dtype.kind == "f" else a for k, a in arrays.items()},
    }
    return Case(id, subject, catches.split(), sorted([dtype, *needs]), request)


def _start(rule: refopt.Rule[Any], rng: np.random.Generator, shape: Shape) -> Array:
    manifold = getattr(rule, "manifold", None)
    return manifold.random(shape, rng) if manifold and rule.coupled_axes else ordinary(rng, shape)


def _recorded_state(
    rule: refopt.Rule[Any], parameters: dict[str, Array], rng: Any, t: int, dtype: str
) -> dict[str, Any]:
    """States that the rule could have reached. The parameters move along with them."""
    gradients = {
        name: [size * ordinary(rng, x.shape) for size in (4, 1, 0.25)]
        for name, x in parameters.items()
    }
    states = {name: rule.init(x) for name, x in parameters.items()}
    for step in zip(*gradients.values(), strict=True):
        inputs = {k: (parameters[k], g, states[k]) for k, g in zip(states, step, strict=True)}
        totals = totals_by_rule((rule, *own) for own in inputs.values()).get(type(rule))
        for name, own in inputs.items():
            parameters[name], states[name] = rule.step(*own, totals)  # type: ignore[call-arg]
    kept = "float64" if dtype == "float64" else "float32"
    return {
        name: {"step": t - 1} | {k: np.asarray(a, kept) for k, a in state.arrays().items()}
        for name, state in states.items()
    }
