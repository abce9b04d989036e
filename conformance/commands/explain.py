"""`refopt explain`"""

import ast
import contextlib
from argparse import Namespace
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table

import refopt
from conformance.explain.tracing import Trace, equations, idea, traced_step
from conformance.suite.twins import check_has_twin
from conformance.targets.target import CannotRunError
from refopt import registry
from refopt.arrays import Array
from refopt.validation import choose

MAX_STEPS = 10_000


def run(arguments: Namespace, console: Console) -> int:
    kind = _rule_named(arguments.rule)
    settings: dict[str, Any] = {"learning_rate": 0.1} | (
        {"manifold": refopt.Sphere()} if hasattr(kind, "manifold") else {}
    )
    settings |= dict(_setting(kind, text) for text in arguments.settings)
    rules = {
        name: kind(**settings) if name == "refopt" else kind.like(name, **settings)
        for name in (
            choose("dialect", like, ["refopt", *kind.DIALECTS])
            for like in arguments.like or ["refopt"]
        )
    }
    if arguments.steps is not None and not 1 <= arguments.steps <= MAX_STEPS:
        raise ValueError(f"--steps must be from 1 to {MAX_STEPS}")
    x = _numbers("--x", arguments.x) if arguments.x else None
    if arguments.plot:
        _plot(rules, arguments, x)
        console.print(f"Wrote {arguments.plot}")
        return 0
    default_x, default_g = _defaults(next(iter(rules.values())), x)
    gradients = [_numbers("--grad", text) for text in arguments.grad or []] or [default_g]
    count = arguments.steps or max(2, len(gradients))
    gradients = (gradients + gradients[-1:] * count)[:count]
    traces = {name: _traces(rule, default_x, gradients) for name, rule in rules.items()}
    console.print(kind.__name__, style="bold")
    for paragraph in idea(kind):
        console.print(paragraph, end="\n\n")
    console.print(Padding(equations(kind), (0, 0, 1, 2), expand=False))
    for name, rule in rules.items():
        shown = {k: v for k, v in rule.non_defaults().items() if k != "dialect"}
        console.print(f"{name}: " + ", ".join(f"{key}={value}" for key, value in shown.items()))
    parted = False
    for t, step in enumerate(zip(*traces.values(), strict=True), 1):
        table, parting = _table(t, list(rules), step)
        console.print(table)
        if parting and not parted:
            console.print(f"They part here, in step {t}, at {parting}.", style="bold")
        parted |= bool(parting)
    if len(rules) > 1 and not parted:
        console.print("They agree on these steps.")
    return 0


def _rule_named(name: str) -> type[refopt.Rule[Any]]:
    """Both rms-prop and rms_prop are RMSprop, though a user's rule may have an underscore."""
    is_known = name.lower() in map(str.lower, registry.rules())
    kind = registry.rule_named(name if is_known else name.replace("-", "").replace("_", ""))
    check_has_twin(kind)
    return kind


def _setting(kind: type[refopt.Rule[Any]], text: str) -> tuple[str, Any]:
    name, equals, written = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not NAME=VALUE")
    name = "learning_rate" if name.lower() == "lr" else name.replace("-", "_")
    name = choose(f"setting of {kind.__name__}", name, kind().settings())
    if name == "manifold":
        names = sorted({*refopt.manifolds.__all__} - {"Manifold", "Product", "LearnedCurvature"})
        return name, getattr(refopt, choose(name, written.replace("-", ""), names))()
    with contextlib.suppress(ValueError, SyntaxError):
        return name, ast.literal_eval(written.capitalize())
    return name, written.lower()


def _numbers(option: str, text: str) -> Array:
    try:
        rows = [row.replace(",", " ").split() for row in text.strip("[] ").split(";")]
        return np.array(rows if len(rows) > 1 else rows[0], float)
    except ValueError:
        raise ValueError(
            f'{option} takes numbers such as 1,-2 or "1,2;3,4", got {text!r}'
        ) from None


def _defaults(rule: refopt.Rule[Any], x: Array | None) -> tuple[Array, Array]:
    """A parameter and a gradient that are small enough to follow by hand."""
    if x is None:
        matrix = rule.coupled_axes == 2 or (
            not rule.POINTWISE and not isinstance(rule, refopt.Twiddle)
        )
        x = np.eye(2) if matrix else np.array([1.0, 0.0])
        if isinstance(getattr(rule, "manifold", None), refopt.PoincareBall):
            x = x / 2
    return x, np.resize([2.0, -0.5, 1.0, 0.25, -1.0], x.shape)


def _traces(rule: refopt.Rule[Any], x: Array, gradients: list[Array]) -> list[Trace]:
    state, traces = rule.init(x), []
    for g in gradients:
        with np.errstate(all="ignore"):
            x, state, trace = traced_step(rule, x, g, state)
        traces.append(trace | {(10**6, "new x"): x})
    return traces


def _table(t: int, names: list[str], traces: tuple[Trace, ...]) -> tuple[Table, str | None]:
    """One step's values, and the name of the first in which the dialects differ."""
    table = Table(f"step {t}", *names, *[""] * (len(names) > 1), box=box.SIMPLE_HEAD)
    keys = sorted(dict.fromkeys(key for trace in traces for key in trace), key=lambda key: key[0])
    latest: list[dict[str, Any]] = [{} for _ in traces]
    parting = None
    for key, following in zip(keys, [*keys[1:], (0, "")], strict=True):
        for values, trace in zip(latest, traces, strict=True):
            values |= {key[1]: trace[key]} if key in trace else {}
        if key[1] == "x" and following[1] == "new x":
            continue
        row = [values.get(key[1], np.nan) for values in latest]
        differs = not all(np.allclose(row[0], value, 1e-12, 0, equal_nan=True) for value in row)
        parting = parting or (key[1] if differs else None)
        digits = next((n for n in range(6, 14) if len({_shown(v, n) for v in row}) > 1), 6)
        table.add_row(
            key[1],
            *(_shown(v, digits) for v in row),
            *["≠"] * differs,
            style="yellow" if differs else None,
        )
    return table, parting


def _shown(value: Any, digits: int) -> str:
    formatter: Any = {"all": lambda number: f"{number + 0:.{digits}g}"}
    return np.array2string(np.asarray(value), formatter=formatter)


def _plot(rules: dict[str, refopt.Rule[Any]], arguments: Namespace, x: Array | None) -> None:
    if arguments.grad:
        raise ValueError("--plot takes its gradients from the landscape, so it has no --grad")
    try:
        from conformance.explain.landscapes import draw
    except ImportError:
        raise CannotRunError("--plot needs matplotlib: pip install matplotlib") from None
    draw(rules, arguments.plot, arguments.steps or 60, x)
