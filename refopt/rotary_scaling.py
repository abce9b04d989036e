"""Ways to slow rotary frequencies down, so that a model reads longer text than it trained on.

Each is a hook for `RotaryEncoding(scaling=...)`.
"""

import abc
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from refopt.arrays import Array
from refopt.records.items import Recordable
from refopt.validation import NonNegative, Positive, PositiveCount, conform

Scaling = Callable[[Array], Array]


def linear(factor: float) -> Scaling:
    """Every frequency is divided by `factor`."""
    conform("factor", factor, Positive)
    return lambda theta: theta / factor


def llama3(
    factor: float, context: int = 8192, low_freq_factor: float = 1.0, high_freq_factor: float = 4.0
) -> Scaling:
    """Slow down the frequencies that make few turns within the original `context`.

    Those with under `low_freq_factor` turns are divided by `factor`, those with over
    `high_freq_factor` stay, and those between are blended. If the two are equal, none is between.
    """
    conform("context", context, Positive)
    blend = high_freq_factor - low_freq_factor
    conform("high_freq_factor − low_freq_factor", blend, NonNegative)

    def scale(theta: Array) -> Array:
        turns = context * theta / (2 * np.pi)
        excess = turns - low_freq_factor
        kept = np.clip(excess / blend, 0, 1) if blend else excess >= 0
        return kept * theta + (1 - kept) * linear(factor)(theta)

    return scale


def yarn(
    factor: float,
    context: int,
    base: float,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    truncate: bool = True,
) -> Scaling:
    """As `llama3`, between `beta_slow` and `beta_fast` turns, but blended by the pair's number.

    `truncate` rounds both ends of the blend outward to whole pairs.
    Peng et al. (2023), "YaRN: Efficient Context Window Extension of Large Language Models".
    """
    for name, value in {"context": context, "beta_fast": beta_fast, "beta_slow": beta_slow}.items():
        conform(name, value, Positive)
    conform("base − 1", base - 1, Positive)

    def scale(theta: Array) -> Array:
        pairs = len(theta)
        low, high = (
            pairs * math.log(context / (2 * math.pi * turns), base)
            for turns in (beta_fast, beta_slow)
        )
        if truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        slowed = np.clip((np.arange(pairs) - low) / (high - low or 1e-3), 0, 1)
        return (1 - slowed) * theta + slowed * linear(factor)(theta)

    return scale


def yarn_attention_factor(section: Mapping[str, Any], factor: float) -> float:
    """The config's own `attention_factor`, or else the paper's 1 + 0.1 · ln(factor)."""

    def gain(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    if "attention_factor" in section:
        return section["attention_factor"]
    if section.get("mscale") and section.get("mscale_all_dim"):
        return gain(section["mscale"]) / gain(section["mscale_all_dim"])
    return gain(1)


def proportional(fraction: float, factor: float = 1.0) -> Scaling:
    """The fastest `fraction` of the pairs are divided by `factor`, and the others stand still."""
    if conform("fraction", fraction, Positive) > 1:
        raise ValueError(f"fraction must be at most 1, got {fraction}")
    slowed = linear(factor)
    return lambda theta: slowed(theta) * (np.arange(len(theta)) < int(fraction * len(theta)))


class LengthScaling(Recordable, abc.ABC):
    """A scaling that gives other frequencies to a sequence that is longer than its `context`.

    The length is the farthest position in a call, plus one. The whole batch shares it.
    """

    context: int
    long_attention_factor: float | None = None

    @abc.abstractmethod
    def __call__(self, theta: Array) -> Array:
        """The frequencies within the context."""

    @abc.abstractmethod
    def theta_at(self, length: int, theta: Array) -> Array:
        """The frequencies for a longer sequence, from those within the context."""

    @abc.abstractmethod
    def check_pairs(self, pairs: int) -> None:
        """Raise unless this scaling fits so many pairs of channels."""

    def applies_at(self, length: int) -> bool:
        """Whether a sequence of this length has outgrown the context."""
        return length > self.context


@dataclass(frozen=True, repr=False)
class LongRope(LengthScaling):
    """Each frequency is divided by its `short_factor`, or beyond `context` by its `long_factor`.

    Beyond `context`, a `long_attention_factor` replaces the encoding's attention factor.
    Ding et al. (2024), "LongRoPE: Extending LLM Context Window Beyond 2 Million Tokens".
    """

    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]
    context: PositiveCount
    long_attention_factor: Positive | None = None

    def __call__(self, theta: Array) -> Array:
        self.check_pairs(len(theta))
        return theta / np.array(self.short_factor)

    def theta_at(self, length: int, theta: Array) -> Array:
        return theta * np.array(self.short_factor) / np.array(self.long_factor)

    def check_pairs(self, pairs: int) -> None:
        if (sizes := (len(self.short_factor), len(self.long_factor))) != (pairs, pairs):
            raise ValueError(f"short_factor and long_factor need {pairs} entries, got {sizes}")

    def __repr__(self) -> str:
        gain = self.long_attention_factor
        more = f", long_attention_factor={gain}" if gain else ""
        return f"LongRope({len(self.long_factor)} factors, context={self.context}{more})"


@dataclass(frozen=True)
class DynamicNtk(LengthScaling):
    """Beyond `context`, the base grows with the length of the sequence.

    The slowest pair is slowed by 1 + factor · (length / context − 1), and the fastest not at all.
    """

    factor: Positive
    context: PositiveCount

    def __call__(self, theta: Array) -> Array:
        return theta

    def theta_at(self, length: int, theta: Array) -> Array:
        stretch = 1 + self.factor * (length / self.context - 1)
        return theta / stretch ** (np.arange(len(theta)) / (len(theta) - 1))

    def check_pairs(self, pairs: int) -> None:
        if pairs < 2:
            raise ValueError("dynamic NTK scaling needs dims of 4 or more")
