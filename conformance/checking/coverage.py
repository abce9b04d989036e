"""What share of a subject's cases a target ran, and what would let it run the others."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from conformance.protocol.judge import Result
from conformance.targets.target import Target
from refopt.interop.torch_settings import ADJUSTABLE
from refopt.registry import rules

# Features of refopt's own, which no other implementation can be expected to have.
EXTENSIONS = frozenset(
    {"row-gradient", "residual", "any-combination", "LearnedCurvature", "bounds", "huge-lists"}
    | {"evaluation", "several-tensors", "cautious-rescaled"}
)
THIN = 50  # percent. A subject with less is not shown as passing.
NARROWER_DECLARATION = "a narrower declaration"


@dataclass(frozen=True)
class Coverage:
    """Of one subject's selected cases, for one target.

    Attributes:
        unlocks: How many of the cases that count each set of features would add, the most first.
        optional: How many cases did not run and do not count: those that need an extension of
            refopt's, or another library's dialect or option.
    """

    ran: int
    unlocks: dict[str, int]
    optional: int

    @classmethod
    def of(cls, target: Target, results: Sequence[Result]) -> "Coverage":
        skipped = [result.case for result in results if result.status == "unsupported"]
        unlocks = Counter(
            " and ".join(lacking) or NARROWER_DECLARATION
            for case in skipped
            for lacking in [target.lacks(case)]
            if not any(is_optional(case.request.get("rule"), need) for need in lacking)
        )
        ran, optional = len(results) - len(skipped), len(skipped) - unlocks.total()
        return cls(ran, dict(unlocks.most_common()), optional)

    @property
    def counted(self) -> int:
        return self.ran + sum(self.unlocks.values())

    @property
    def percent(self) -> float:
        return 100 * self.ran / self.counted if self.counted else 100

    @property
    def is_thin(self) -> bool:
        return self.percent < THIN

    def advice(self, most: int = 4) -> str:
        """The features that would unlock most cases, with their counts."""
        named = [f"{features} ({count})" for features, count in self.unlocks.items()]
        others = sum(list(self.unlocks.values())[most:])
        return ", ".join(named[:most] + [f"other features ({others})"] * bool(others))

    def __str__(self) -> str:
        return f"{self.ran} of {self.counted} ({int(self.percent)}%)"


def is_optional(rule: str | None, feature: str) -> bool:
    """Whether an implementation of this rule is whole without the feature."""
    return feature in EXTENSIONS or feature.startswith("like-") or feature in _rare_settings(rule)


@cache
def _rare_settings(rule: str | None) -> frozenset[str]:
    """Those that PyTorch's class lacks, or where there is none, the keyword-only ones."""
    fields = dataclasses.fields(rules()[rule]) if rule else ()
    usual = ADJUSTABLE.get(rule or "") or [field.name for field in fields if not field.kw_only]
    return frozenset(field.name for field in fields) - {*usual, "weight_decay"}
