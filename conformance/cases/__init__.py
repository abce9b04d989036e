"""One file per subject. Each has `MISTAKES`, and `cases()`, whose cases name what they catch."""

import functools
import importlib
import pkgutil
from types import ModuleType

from conformance.protocol.case import Case
from conformance.suite.mistakes import Mistake


def _modules() -> list[ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return [importlib.import_module(f"{__name__}.{name}") for name in names]


def recipes() -> list[Case]:
    """Every case, without its expected values."""
    return [case for module in _modules() for case in module.cases()]


@functools.cache
def catalogue() -> dict[str, Mistake]:
    """Every mistake, by id."""
    return {mistake.id: mistake for module in _modules() for mistake in module.MISTAKES}
