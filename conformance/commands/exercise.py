"""`refopt exercise`"""

import shlex
from argparse import Namespace

from rich.console import Console

from conformance.checking import runner
from conformance.commands.starter import starter
from conformance.reports.terminal import printable
from refopt.registry import rule_named


def run(arguments: Namespace, console: Console) -> int:
    kind, path = rule_named(arguments.rule.replace("-", "").replace("_", "")), arguments.file
    if path.suffix.lower() != ".py" or ":" in str(path):
        raise ValueError(f"{path}: --target needs a name that ends in .py and has no colon")
    if not path.parent.is_dir():
        raise ValueError(f"{path}: there is no folder {path.parent}")
    command = shlex.join(["refopt", "check", "--target", str(path)])
    text = starter(kind, runner.select(), command)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise ValueError(f"{path} already exists and was left alone. Choose another name") from None
    advice = f"Wrote {path}. Fill in its function, and then run: {command}"
    console.print(printable(advice), soft_wrap=True)
    return 0
