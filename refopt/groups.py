"""Groups of parameters that have their own rule, rate or hyperparameters."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Self

from refopt.records.items import Recordable
from refopt.registry import check_registered, rule_named
from refopt.rule import Rule
from refopt.validation import NonNegative, conform

Predicate = Callable[[str, Any], bool]

# These say what the whole run is after, so even a group with another rule follows them.
OF_THE_RUN = ("rounding", "maximize", "lookahead", "ema")


@dataclass(frozen=True, init=False)
class Group(Recordable):
    """The parameters that `match` picks, and what is different for them.

    Args:
        match: A path pattern such as "*.bias", a list of them, or `predicate(path, parameter)`.
        rule: Another rule's class. It starts from its own defaults and not the main rule's,
            except for `rounding`, `maximize`, `lookahead` and `ema`.
        lr_scale: The group's rate, as a multiple of the optimizer's.
        like: A dialect for `rule`.
        settings: Hyperparameters, such as `weight_decay=0`. With a `learning_rate` among them,
            the group follows that in place of the optimizer's rate and schedule.
    """

    match: tuple[str, ...] | Predicate
    rule: str | None
    lr_scale: float
    like: str | None
    settings: dict[str, Any]

    def __init__(
        self,
        match: str | Sequence[str] | Predicate,
        rule: type | str | None = None,
        *,
        lr_scale: float = 1.0,
        like: str | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(rule, type | str | None):
            raise TypeError(f"a Group's rule is a class such as AdamW, got {rule!r:.60}")
        if isinstance(rule, type):
            rule = vars(rule).get("SPEC", rule)  # an optimizer of the backend stands for its rule
            check_registered(rule)
        patterns = [match] if isinstance(match, str) else match
        vars(self).update(
            match=match if callable(match) else conform("match", patterns, tuple[str, ...]),
            rule=rule and rule_named(rule if isinstance(rule, str) else rule.__name__).__name__,
            lr_scale=conform("lr_scale", lr_scale, NonNegative),
            like=conform("like", like, str | None),
            settings={k: tuple(v) if isinstance(v, list) else v for k, v in settings.items()},
        )

    def matches(self, path: str, parameter: Any) -> bool:
        """Whether the parameter is in the group."""
        if callable(self.match):
            return bool(self.match(path, parameter))
        return any(matches(path, pattern) for pattern in self.match)

    def rule_beside(self, main: Rule[Any]) -> Rule[Any]:
        """The group's rule, in an optimizer whose rule is `main`."""
        if self.rule is None and self.like is None:
            return replace(main, **self.settings)
        kind = rule_named(self.rule or type(main).__name__)
        settings = {name: getattr(main, name) for name in OF_THE_RUN} | self.settings
        return kind.like(self.like, **settings) if self.like else kind(**settings)

    def matching(self, match: Iterable[str] | Predicate) -> Self:
        """The same group for other parameters."""
        match = match if callable(match) else tuple(match)
        return self.from_fields(**self.recorded_fields() | {"match": match})

    @classmethod
    def from_fields(cls, **fields: Any) -> Self:
        """The inverse of `recorded_fields`."""
        settings = fields.pop("settings", {})
        return cls(**fields, **settings)


def matches(path: str, pattern: str) -> bool:
    """Whether the path is the pattern, or fits it as a shell glob in which * spans dots."""
    return path == pattern or (not set(pattern).isdisjoint("*?[") and fnmatchcase(path, pattern))


def not_a_matrix(path: str, parameter: Any) -> bool:
    """A predicate for the vectors and scalars, which Muon has nothing to offer."""
    return parameter.ndim < 2
