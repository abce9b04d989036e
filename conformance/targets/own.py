"""Makes targets of a user's own code: FILE.py, FILE.py:NAME or module:NAME, and then :RULE."""

import functools
import importlib
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from conformance.targets.function import FunctionTarget
from conformance.targets.names import rule_in_name
from conformance.targets.source import load_file
from conformance.targets.target import CannotRunError, Target
from refopt.registry import rules
from refopt.validation import choose

# For the base class of a library's optimizers: its wrapper's module and class, and its dialect.
WRAPPERS = {
    "torch.optim.optimizer.Optimizer": ("pytorch", "TorchTarget", "torch"),
    "mlx.optimizers.optimizers.Optimizer": ("mlx_optimizers", "MLXTarget", "mlx"),
}


def own_targets(name: str) -> list[Target]:
    """The targets that the name stands for."""
    source, _, rest = name.partition(":")
    attribute, _, rule = rest.partition(":")
    module = _module(source)
    if not attribute:
        return [FunctionTarget(_functions(module, source), name=source)]
    try:
        found: Any = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        public = [key for key in vars(module) if not key.startswith("_")]
        found = getattr(module, choose(f"name in {source}", attribute, public))
    if wrapped := _wrapped(found, rule, f"{source}:{attribute}"):
        return [wrapped]
    if isinstance(found, type) and issubclass(found, Target):
        found = found()
    targets = list(found) if isinstance(found, list | tuple) else [found]
    if not targets or not all(isinstance(target, Target) for target in targets):
        raise CannotRunError(
            f"{name} is no Target, no NumPy function, and no subclass of PyTorch's or MLX's "
            "Optimizer. Wrap anything else in their style in TorchTarget or MLXTarget"
        )
    if rule:
        raise CannotRunError(f"{source}:{attribute} is a Target, which names its own rules")
    return targets


def _module(source: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    if source.lower().endswith(".py"):
        return load_file(Path(source).expanduser())
    try:
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise CannotRunError(f"cannot load {source}: {type(error).__name__}: {error}") from None


def _functions(module: ModuleType, source: str) -> dict[str, Any]:
    """Those that have a rule's name, with or without _step or _update."""
    known = {rule.lower(): rule for rule in rules()}
    found: dict[str, Any] = {}
    for name, function in vars(module).items():
        rule = known.get(re.sub(r"_(step|update)$|_", "", name.lower()))
        if rule and inspect.isfunction(function) and found.setdefault(rule, function) != function:
            raise CannotRunError(
                f"{source} has two functions for {rule}. Name one: {source}:{name}"
            )
    if not found:
        raise CannotRunError(
            f"{source} has no function with the name of a rule, such as adam(x, g, state, t, lr). "
            f"The names are {', '.join(known)}. For a class or a Target, write {source}:NAME"
        )
    return found


def _wrapped(found: Any, rule: str, name: str) -> Target | None:
    if inspect.isfunction(found):
        return FunctionTarget({rule or rule_in_name(found): found}, name=name)
    kind = found.func if isinstance(found, functools.partial) else found
    for base in getattr(kind, "__mro__", ()):
        if entry := WRAPPERS.get(f"{base.__module__}.{base.__name__}"):
            module, wrapper, like = entry
            wrap = getattr(importlib.import_module(f"{__package__}.{module}"), wrapper)
            return wrap({rule or rule_in_name(found): found}, like, name)
    return None
