"""Builds the inputs of cases, from seeds that depend only on their ids."""

import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import refopt
from conformance.case import Case
from conformance.requests import in_dialect, settings_of
from refopt.arrays import Array, Shape

RATE = 1 / 4
RANKS: list[Shape] = [(), (3,), (3, 2), (2, 3, 2), (2, 3, 1, 2)]


def generator(id: str) -> np.random.Generator:
    """The random numbers of a case."""
    return np.random.default_rng(zlib.crc32(id.encode()))


def ordinary(rng: np.random.Generator, shape: Shape) -> Array:
    """Numbers of either sign between 1/4 and 5/4 in magnitude."""
    return np.asarray(rng.uniform(0.25, 1.25, shape) * rng.choice([-1, 1], shape))


def slug(name: str) -> str:
    """ "RiemannianAdam" as "riemannian-adam"."""
    return re.sub(r"(?<=Riemannian)|(?<=Poincare)", "-", name).lower()


def manifold_needs(manifold: refopt.Manifold) -> list[str]:
    """The manifold's name, and the settings in which it is not the default one."""
    return [type(manifold).__name__, *manifold.non_defaults()]


@dataclass(frozen=True)
class Recipes:
    """Makes cases for one rule.

    Attributes:
        loud: Hyperparameters so large that every term shows, and exact in any dtype.
        shape: That of the parameter, unless a case says otherwise.
    """

    kind: type[refopt.Rule[Any]]
    loud: dict[str, Any] = field(default_factory=dict)
    shape: Shape = (3, 5)
    subject: str | None = None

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
        needs: Sequence[str] = (),
        exact: Sequence[str] = (),
        omitted: Sequence[str] = (),
        **settings: Any,
    ) -> Case:
        """A case of `steps` steps, of which the first is number t, from a recorded state if t > 1.

        Gradients fall from step to step. From 12 steps on, the rate changes on the way.

        Args:
            catches: The ids of the mistakes that it rejects, separated by spaces.
            defaults: Start from the default hyperparameters and not the loud ones.
            x: The parameter, if it is not to be random.
            g: The gradient of every step, likewise.
            joins: The last parameter has no gradient before the step with this index.
            rough: Gradients rise and fall, a third of their elements is zero, and so is the rate
                in every fourth step, the first included.
            reloads: The state is saved and loaded before the step with this index.
        """
        subject = self.subject or self.kind.__name__
        id = f"{slug(subject)}/{name}"
        given: dict[str, Any] = {"learning_rate": rate} | ({} if defaults else self.loud) | settings
        rule, rng, rate = self.kind(**given), generator(id), given["learning_rate"]
        shapes = shapes or [self.shape if x is None else np.shape(x)]
        names = ["w"] if len(shapes) == 1 else [f"w{i}" for i in range(len(shapes))]
        parameters = {
            name: _start(rule, rng, shape) if x is None else np.asarray(x, float)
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
        rates = [0 if rough and i % 4 == 0 else rate for i, rate in enumerate(rates)]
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
        }
        features = {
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

    def in_time(self, prefix: str = "") -> Iterator[Case]:
        """What any rule must get right from step to step."""
        yield self.case(f"{prefix}trajectory", "rate-ignored", steps=12)
        yield self.case(f"{prefix}float64", "float32-arithmetic", steps=12, dtype="float64")
        yield self.case(
            f"{prefix}defaults",
            "rate-ignored",
            defaults=True,
            steps=12,
            rate=0.05,
            **self._manifold,
        )
        yield self.case(f"{prefix}first-step", "gradient-sign")
        yield self.case(f"{prefix}step-10", "state-dropped", t=10)

    def in_use(self) -> Iterator[Case]:
        """Late steps, memory layouts, several parameters, saving and loading, and dialects."""
        for t in (2, 1000, 100_000):
            yield self.case(f"step-{t}", "state-dropped", t=t)
        yield self.case(
            "transposed-parameter", "parameter-layout", transposed="parameters", steps=2
        )
        yield self.case("transposed-gradient", "gradient-layout", transposed="gradients", steps=2)
        yield self.case(
            "late-parameter", "missing-gradient-as-zero", shapes=[self.shape] * 3, steps=5, joins=3
        )
        yield self.case("save-and-load", "state-lost-on-load", steps=4, reloads=2)
        for dialect in self.kind.DIALECTS:
            case = self.case(
                f"like-{dialect}",
                "state-dropped",
                shapes=[self.shape] * 2,
                steps=12,
                joins=3,
                needs=[f"like-{dialect}"],
            )
            yield replace(case, request=in_dialect(case.request, dialect))

    def in_space(self, matrices: bool = False) -> Iterator[Case]:
        """Sizes, ranks, magnitudes and 16-bit types, for a rule that takes any tensor."""
        sizes: list[Shape] = [(1, n) if matrices else (n,) for n in (1, 7, 16, 33)]
        bulk = (7, 293) if matrices else (2051,)
        decades = np.array([0, 1e-30, -1e-12, 1e-8, -1e-6, 1e-4, -1e-2, 1, -1e3, 1e9])
        as_shape = (2, -1) if matrices else (-1,)
        yield self.case("sizes", "tail-skipped", shapes=sizes, steps=2, omitted=["state"])
        yield self.case("ranks", "gradient-sign", shapes=RANKS, steps=2, needs=["any-rank"])
        yield self.case("large", "tail-skipped blocks-skipped", shapes=[bulk], omitted=["state"])
        yield self.case(
            "magnitudes",
            "gradient-sign",
            defaults=True,
            x=np.ones(10).reshape(as_shape),
            g=decades.reshape(as_shape),
            steps=2,
        )
        for dtype in ("bfloat16", "float16"):
            catches = "16-bit-blocks-skipped dtype-promoted"
            yield self.case(
                dtype, catches, dtype=dtype, shapes=sizes[-1:], rate=1, omitted=["state"]
            )
        extremes = np.array([0, 1e-4, 1e-3, 1, -1, 300]).reshape(as_shape)
        yield self.case(
            "float16-extremes",
            "dtype-promoted",
            defaults=True,
            dtype="float16",
            x=np.full(extremes.shape, 1 / 256),
            g=extremes,
            rate=1 / 64,
            omitted=["state"],
        )

    def rows(self, name: str = "row-gradient") -> Case:
        """A row-sparse step with a repeated row."""
        values = ordinary(generator(name), (4, *self.shape[1:]))
        gradient = {"indices": np.array([4, 1, 4, 0], np.int32), "values": values}
        coasts = "Adagrad" not in self.kind.__name__  # under a zero gradient
        catches = "repeated-rows-overwritten" + " idle-rows-step" * coasts
        return self.case(name, catches, shapes=[(6, *self.shape[1:])], g=gradient, t=10)

    def in_rough(
        self,
        shapes: Sequence[Shape],
        *options: dict[str, Any],
        prefix: str = "",
        needs: Sequence[str] = (),
    ) -> Iterator[Case]:
        """Each set of options on tensors of several ranks, in a run that is not smooth."""
        for chosen in options:
            name = "-".join([f"{prefix}rough", *chosen]).replace("_", "-")
            yield self.case(
                name, "zero-rate-skipped", shapes=shapes, steps=6, rough=True, needs=needs, **chosen
            )

    def in_late(self, prefix: str = "") -> Iterator[Case]:
        """Default decay rates are so slow that their corrections still act after 1,000 steps."""
        for t in (100, 2000):
            yield self.case(
                f"{prefix}defaults-step-{t}",
                "gradient-sign",
                defaults=True,
                t=t,
                steps=2,
                **self._manifold,
            )

    def battery(self, *options: dict[str, Any], matrices: bool = False) -> list[Case]:
        """The cases that every Euclidean rule gets. `options` are the settings worth combining."""
        cases = [*self.in_time(), *self.in_late(), *self.in_use(), *self.in_space(matrices)]
        # One shape comes twice, for implementations that batch equal shapes.
        shapes, everything = (
            [*RANKS, RANKS[2]],
            {k: v for chosen in options for k, v in chosen.items()},
        )
        cases += self.in_rough(shapes, {}, *options, needs=["any-rank"])
        own = self.kind().settings().items() - refopt.Rule().settings().items()
        flipped = {name: not value for name, value in own if isinstance(value, bool)}
        variants = {"all-options": everything, "all-switches": everything | flipped}
        for name, chosen in variants.items():
            if chosen not in options:
                cases.append(
                    self.case(
                        f"rough-{name}",
                        "zero-rate-skipped",
                        shapes=shapes,
                        steps=6,
                        rough=True,
                        needs=["any-rank", "any-combination"],
                        **chosen,
                    )
                )
        return cases if self.kind.WHOLE_TENSOR else [*cases, self.rows()]

    def on(self, manifold: refopt.Manifold, shape: Shape) -> "Recipes":
        """The same recipes on a manifold."""
        return replace(self, loud=self.loud | {"manifold": manifold}, shape=shape)

    @property
    def _manifold(self) -> dict[str, Any]:
        return {name: value for name, value in self.loud.items() if name == "manifold"}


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
    states = {}
    for name, x in parameters.items():
        state = rule.init(x)
        for size in (4, 1, 0.25):
            x, state = rule.step(x, size * ordinary(rng, x.shape), state)
        kept = "float64" if dtype == "float64" else "float32"
        moments = {key: moment.astype(kept) for key, moment in state.moments().items()}
        parameters[name], states[name] = x, {"step": t - 1} | moments
    return states
