"""`refopt explain`"""

import importlib.util
import itertools
from argparse import Namespace
from pathlib import Path
from typing import Any

from rich.console import Console

import refopt
from conformance.explain import choices
from conformance.explain.choices import Rules
from conformance.explain.rope import chosen_encoding, print_rope
from conformance.explain.symbols import symbols_of, worked_steps
from conformance.explain.tables import differing_labels, print_equations, print_table
from conformance.explain.tracing import equations, idea
from conformance.targets.target import CannotRunError
from refopt.arrays import Array

MAX_STEPS = 10_000


def run(arguments: Namespace, console: Console) -> int:
    assignments = [word for word in arguments.words if "=" in word]
    names = [choices.known_name(word) for word in arguments.words if "=" not in word]
    if not names:
        raise ValueError("name a rule to explain, such as adam")
    if arguments.steps is not None and not 1 <= arguments.steps <= MAX_STEPS:
        raise ValueError(f"--steps must be from 1 to {MAX_STEPS}")
    x = None if arguments.x is None else choices.numbers("--x", arguments.x)
    path = _picture_path(arguments, names)
    if choices.ROPE in names:
        if len(names) > 1 or arguments.grad or arguments.like:
            raise ValueError("rope is not an optimizer, so it takes no rule, --grad or --like")
        _explain_rope(console, assignments, x, arguments.steps, path)
    elif path:
        from conformance.explain.landscapes import draw

        rules = choices.chosen_rules(names, assignments, arguments.like)
        console.print("\n".join(draw(rules, path, arguments.steps or 60, x)))
    else:
        rules = choices.chosen_rules(names, assignments, arguments.like)
        x = choices.usual_parameter(rules) if x is None else x
        _explain_rules(console, rules, x, _gradients(arguments, x), are_dialects=len(names) == 1)
    if path:
        console.print(f"Wrote {path}")
    return 0


def _picture_path(arguments: Namespace, names: list[str]) -> Path | None:
    """The file that --plot names, or else one that does not exist yet."""
    if arguments.plot is None:
        return None
    if arguments.grad:
        raise ValueError("--plot takes its gradients from the landscape, so it has no --grad")
    if importlib.util.find_spec("matplotlib") is None:
        raise CannotRunError("--plot needs matplotlib: pip install matplotlib")
    if isinstance(arguments.plot, Path):
        return arguments.plot
    stem = "-".join(names).lower()
    paths = (Path(f"{stem}-{n}.png" if n > 1 else f"{stem}.png") for n in itertools.count(1))
    return next(path for path in paths if not (path.exists() or path.is_symlink()))


def _gradients(arguments: Namespace, x: Array) -> list[Array]:
    """One for each step. The last that was given repeats."""
    given = [choices.numbers("--grad", text) for text in arguments.grad or []]
    count = arguments.steps or max(2, len(given))
    if count < len(given):
        raise ValueError(f"--grad is given {len(given)} times, but --steps is only {count}")
    given = given or [choices.usual_gradient(x)]
    return given + given[-1:] * (count - len(given))


def _explain_rope(
    console: Console, assignments: list[str], x: Array | None, count: int | None, path: Path | None
) -> None:
    rope, x, settings = chosen_encoding(assignments, x)
    if path:
        from conformance.explain.rope_picture import draw_rope

        draw_rope(rope, x, settings, count or 6, path)
    else:
        print_rope(console, rope, x, settings, count or 3)


def _explain_rules(
    console: Console, rules: Rules, x: Array, gradients: list[Array], are_dialects: bool
) -> None:
    runs = [worked_steps(rule, x, gradients) for rule in rules.values()]
    for kind in dict.fromkeys(map(type, rules.values())):
        _introduce(console, kind)
    for name, rule in rules.items():
        console.print(f"{name}: {choices.described(rule, spell_out_dialect=True)}")
    have_parted = False
    for t, step in enumerate(zip(*runs, strict=True), 1):
        columns = dict(zip(rules, step, strict=True))
        # Two different rules may use one letter for different things, so nothing is marked there.
        differing = differing_labels(columns) if are_dialects else []
        print_table(console, f"step {t}", columns, differing)
        if differing and not have_parted:
            console.print(f"\nThey part here, in step {t}, at {differing[0]}.", style="bold")
            have_parted = True
    if are_dialects and len(rules) > 1 and not have_parted:
        console.print("\nThey agree on these steps.")


def _introduce(console: Console, kind: type[refopt.Rule[Any]]) -> None:
    console.print(kind.__name__, style="bold")
    for paragraph in idea(kind):
        console.print(paragraph, end="\n\n")
    print_equations(console, equations(kind))
    if (symbols := symbols_of(kind)) and symbols.note:
        console.print(symbols.note, end="\n\n")
