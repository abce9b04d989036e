"""Reads a configuration, so that no key of it is silently lost."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from mlx_lm.lora import yaml_loader

from refopt.validation import choose


class _Loader(yaml_loader):
    """mlx-lm's loader, which reads 1e-5 as a number. This one refuses a key with two values."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen: dict[str, yaml.Node] = {}
        for key, value in node.value:
            first = seen.setdefault(str(key.value), value)
            if first.value != value.value:
                lines = " and ".join(str(own.start_mark.line + 1) for own in (first, value))
                raise yaml.YAMLError(f"{key.value} has two values, in lines {lines}")
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[Any, Any]:
    """The keys and values in the file."""
    try:
        with path.open("rb") as file:
            content = yaml.load(file, _Loader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        hint = ". Put a pattern that begins with * in quotes" if "alias" in cause else ""
        raise ValueError(f"{path} cannot be read: {cause}{hint}") from None
    if not isinstance(content, dict | None):
        raise ValueError(f"{path} must have lines such as 'iters: 100', with a space after the ':'")
    return content or {}


def with_known_keys(what: str, section: Any, known: Iterable[str]) -> dict[str, Any]:
    """A section with its keys spelt as they are known, whatever their case and their dashes."""
    if not isinstance(section, dict | None):
        raise ValueError(f"{what} must hold keys and values, got {section!r:.60}")
    known, spelt = list(known), {}
    for key, value in (section or {}).items():
        if (name := choose(f"key of {what}", str(key).replace("-", "_"), known)) in spelt:
            raise ValueError(f"{what} has {name} twice, in two spellings")
        spelt[name] = value
    return spelt


def whole_if_possible(value: Any) -> Any:
    """1e3 is read as a float, but may stand where a count is needed."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
