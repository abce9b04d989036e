"""Redraws the pictures: `python -m docs.draw` for all, or `python -m docs.draw adam` for a few."""

import argparse
import importlib
import pkgutil

from docs import figures

NAMES = [module.name for module in pkgutil.iter_modules(figures.__path__)]


def main() -> None:
    modules = {name: importlib.import_module(f"docs.figures.{name}") for name in NAMES}
    drawings = {name: module.draw for name, module in modules.items() if hasattr(module, "draw")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"one of {', '.join(drawings)}")
    names = parser.parse_args().names or list(drawings)
    if unknown := [name for name in names if name not in drawings]:
        parser.error(f"docs/figures has no drawing named {unknown[0]}")
    for name in names:
        drawings[name]()


if __name__ == "__main__":
    main()
