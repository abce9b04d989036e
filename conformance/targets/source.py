"""Runs a user's Python file, and says where in it an error arose."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from conformance.targets.target import CannotRunError
from refopt.registry import rules, unregister
from refopt.rule import Rule


def load_file(path: Path) -> ModuleType:
    """The file as a module. It is compiled afresh, so an edit always shows."""
    if not path.is_file():
        raise CannotRunError(f"there is no file {path}")
    # Pickle and dataclasses look a module up by its name, which must not hide another module.
    module = ModuleType(f"refopt_target_{path.stem.replace('.', '_')}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path.append(str(path.resolve().parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise CannotRunError(f"cannot load {path}: {located(error, str(path))}") from None
    return module


def load_rules(path: Path) -> list[type[Rule[Any]]]:
    """Run the file, and return the rules that it has registered."""
    before = rules()
    load_file(path)
    if found := [kind for name, kind in rules().items() if name not in before]:
        return found
    raise CannotRunError(f"{path} registers no rule: decorate yours with mlx_backend.register")


@contextmanager
def rules_of(path: Path | None) -> Iterator[list[type[Rule[Any]]]]:
    """A block in which the rules of this file, if there is one, are registered."""
    before = rules()
    try:
        yield load_rules(path) if path else []
    finally:
        for name in rules().keys() - before.keys() if path else ():
            unregister(name)


def located(error: BaseException, file: str) -> str:
    """The error, with the last line of this file that led to it."""
    kind = type(error).__name__
    if isinstance(error, SyntaxError) and error.filename == file:
        return f"{kind}: {error.msg}, in {file}, line {error.lineno}: {(error.text or '').strip()}"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
    place = f", in {file}, line {frames[-1].lineno}: {frames[-1].line}" if frames else ""
    return f"{kind}: {error}{place}"
