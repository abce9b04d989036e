"""Frozen, validated settings, with named dialects."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from refopt.records.items import Recordable
from refopt.validation import choose

Dialects = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Configuration(Recordable):
    """The base of rules, manifolds and clipping. Fields are validated on construction."""

    # For each library, the switches and defaults in which it differs from ours.
    DIALECTS: ClassVar[Dialects] = {}

    @classmethod
    def like(cls, dialect: str, /, *args: Any, **settings: Any) -> Self:
        """Build with the switches and defaults of a library. What you pass overrides them."""
        row = cls.DIALECTS[choose(f"dialect of {cls.__name__}", dialect, cls.DIALECTS)]
        by_position = cls.__match_args__[: len(args)]
        return cls(*args, **{k: v for k, v in row.items() if k not in by_position} | settings)

    def in_dialect(self, dialect: str | None) -> Self:
        """A copy in which the fields still at their defaults take the dialect's values."""
        row = self.DIALECTS.get(dialect or "", {})
        changed = self.non_defaults()
        return dataclasses.replace(self, **{k: v for k, v in row.items() if k not in changed})

    def settings(self) -> dict[str, Any]:
        """Every field by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def non_defaults(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        return {name: value for name, value in self.settings().items() if value != defaults[name]}
