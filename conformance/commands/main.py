"""The `refopt` command. It imports a command's module only to run it, so that --help is quick."""

import argparse
import contextlib
import importlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO, cast

from conformance.commands.output import Output

INTERRUPTED = 130  # what a shell reports of a program that Ctrl-C has ended


def parser() -> argparse.ArgumentParser:
    """The arguments of every command."""
    main = argparse.ArgumentParser(
        prog="refopt", description="An executable specification of optimizers."
    )
    commands = main.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    check = command("check", "Hold an implementation to the golden records")
    check.epilog = "Exit status: 0 if nothing failed, 1 if something did, 2 if nothing was checked."
    _add_target(check, required=False)
    _add_selection(check)
    _add_rules(check, "check the rules that this file registers, each against its twin in NumPy")
    check.add_argument(
        "--expect-failures",
        type=Path,
        metavar="FILE",
        help='TOML lines of "case pattern" = "reason"',
    )
    for form in ("json", "junit", "html"):
        check.add_argument(f"--{form}", type=Path, metavar="FILE", help="write this report too")
    check.add_argument(
        "--thorough",
        action="store_true",
        help="on a Linux CPU, have mx.compile fuse the graph of every case, which takes minutes",
    )
    check.add_argument(
        "--min-coverage",
        default="0",
        metavar="PERCENT",
        help="fail unless this share of each rule's cases ran",
    )

    show = command("show", "Print one case, and where a target first parts from it")
    show.epilog = "Exit status: 1 if the target fails the case, 2 if it does not support it."
    show.add_argument("case", metavar="CASE", help="an id, such as adam/first-step")
    _add_target(show, required=False)
    _add_declarations(show)
    _add_rules(show, "the case is one of a rule that this file registers")
    show.add_argument("--full", action="store_true", help="print every step and element")

    identify = command("identify", "Find an implementation's declarations from its outputs")
    identify.epilog = "Exit status: 0 if they explain everything, 1 if not, 2 if it cannot run."
    _add_target(identify, required=True)
    identify.add_argument("--declare", type=Path, metavar="FILE", help="take its names from here")
    identify.add_argument("--write", type=Path, metavar="FILE", help="write a file for --declare")
    identify.add_argument("--force", action="store_true", help="overwrite that file if it exists")

    export = command("export", "Write the golden records and their schema to a folder")
    export.add_argument("directory", type=Path)
    _add_selection(export)

    fill = command("fill", "Bring the golden records up to date with the reference")
    fill.add_argument("directory", type=Path, nargs="?", help="default: the package's own")

    inspect = command("inspect", "Show what a record holds, or where two differ")
    inspect.add_argument("file", type=Path)
    inspect.add_argument("other", type=Path, nargs="?", help="exit status 1 if the two differ")
    inspect.add_argument("--json", action="store_true", help="print JSON")

    explain = command("explain", "Print the equations of some rules and work a few steps")
    explain.add_argument(
        "words",
        nargs="+",
        metavar="RULE|NAME=VALUE",
        help="one or more rules, such as sgd, momentum or adam, or else rope; then settings, such "
        "as eps=0.1 betas=0.5,0.9 manifold=sphere, or adam.lr=0.3 for one rule alone",
    )
    _add_rules(explain, "also know the rules that this file registers")
    explain.add_argument(
        "--like",
        action="append",
        default=[],
        metavar="DIALECT",
        help='give two to compare them; "refopt" is our own',
    )
    explain.add_argument("--x", metavar="VALUES", help='the parameter, such as -1,2 or "1,2;3,4"')
    explain.add_argument(
        "--grad",
        action="append",
        metavar="VALUES",
        help="one step's gradient; the last one repeats",
    )
    explain.add_argument("--steps", type=int, help="how many steps to work")
    explain.add_argument(
        "--plot",
        type=Path,
        nargs="?",
        const=True,
        metavar="FILE",
        help="draw the paths to this image, or to a new one; FILE.gif is an animation",
    )

    exercise = command("exercise", "Write a starter file for implementing a rule in NumPy")
    exercise.add_argument("rule")
    exercise.add_argument("file", type=Path)

    # Its arguments are mlx-lm's, so it reads them itself.
    summary = "Fine-tune a language model as mlx_lm.lora does"
    lora = commands.add_parser("lora", help=summary, add_help=False, allow_abbrev=False)
    _add_rules(lora, "the optimizer may be a rule that this file registers")
    return main


def _add_target(command: argparse.ArgumentParser, required: bool) -> None:
    which = command.add_mutually_exclusive_group(required=required)
    which.add_argument(
        "--target",
        metavar="NAME",
        help="mlx_backend (check's default), refopt, torch, optax, keras, geoopt, "
        "mlx.optimizers; FILE.py with NumPy functions; or FILE.py:NAME or module:NAME for an "
        "optimizer class or a Target",
    )
    which.add_argument("--exec", metavar="COMMAND", help="a program that speaks the CBOR protocol")
    command.add_argument(
        "--device",
        type=str.lower,
        help="cpu or gpu, with no fallback; or metal-simulator, which runs the backend's Metal "
        "source on this machine's CPU",
    )
    command.add_argument(
        "--timeout",
        type=float,
        default=10.0,
        metavar="SECONDS",
        help="for each reply of --exec (default: 10)",
    )


def _add_rules(command: argparse.ArgumentParser, meaning: str) -> None:
    command.add_argument("--rules", type=Path, metavar="FILE.py", help=meaning)


def _add_declarations(command: argparse.ArgumentParser) -> None:
    command.add_argument("--like", metavar="DIALECT", help="expect this library's mathematics")
    command.add_argument(
        "--declare", type=Path, metavar="FILE", help="a TOML file of the intended differences"
    )


def _add_selection(command: argparse.ArgumentParser) -> None:
    _add_declarations(command)
    command.add_argument(
        "--dtype", type=str.lower, choices=["float64", "float32", "bfloat16", "float16"]
    )
    command.add_argument(
        "-k",
        "--cases",
        action="append",
        default=[],
        metavar="PATTERN",
        help='only these ids, such as "adam/*"',
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. An error in its input is one line on standard error, and exit status 2."""
    output = Output(sys.stdout)
    try:
        with contextlib.redirect_stdout(cast(TextIO, output)):
            return _run(argv)
    except KeyboardInterrupt:
        print("refopt: interrupted", file=sys.stderr)
        return INTERRUPTED
    finally:
        output.flush()


def _with_negative_values_attached(words: Sequence[str]) -> list[str]:
    """`--grad -1,2` becomes `--grad=-1,2`, because argparse would take -1,2 for an option."""
    attached: list[str] = []
    for word in words:
        if attached[-1:] in (["--x"], ["--grad"]) and re.match(r"-([\d.]|inf|nan)", word):
            attached[-1] += f"={word}"
        else:
            attached.append(word)
    return attached


def _run(argv: Sequence[str] | None) -> int:
    words = _with_negative_values_attached(sys.argv[1:] if argv is None else argv)
    arguments, rest = parser().parse_known_args(words)
    if arguments.command == "explain" and not any(word.startswith("-") for word in rest):
        arguments.words += rest  # argparse takes no more of them once an option has come
    elif arguments.command == "lora":
        arguments.words = rest
    elif rest:
        parser().error(f"unrecognized arguments: {' '.join(rest)}")
    from rich.console import Console

    from conformance.reports.terminal import printable
    from conformance.targets.source import rules_of
    from conformance.targets.target import CannotRunError

    try:
        command = importlib.import_module(f"conformance.commands.{arguments.command}")
        with rules_of(getattr(arguments, "rules", None)) as arguments.own_rules:
            return command.run(arguments, Console(highlight=False, markup=False, emoji=False))
    except (CannotRunError, ValueError, TypeError, OSError) as error:
        print(printable(f"refopt {arguments.command}: {error}"), file=sys.stderr)
        return 2
