"""Ways to slow rotary frequencies down, so that a model reads longer text than it trained on.

Each function returns a hook for `RotaryEncoding(scaling=...)`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from refopt.arrays import Array
from refopt.validation import Positive, conform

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
    `high_freq_factor` stay, and those between are blended.
    """
    conform("high_freq_factor − low_freq_factor", high_freq_factor - low_freq_factor, Positive)

    def scale(theta: Array) -> Array:
        turns = context * theta / (2 * np.pi)
        kept = np.clip((turns - low_freq_factor) / (high_freq_factor - low_freq_factor), 0, 1)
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


def arguments_from(config: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `RotaryEncoding` that a Hugging Face config stands for."""
    section = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if any(isinstance(value, Mapping) for value in section.values()):
        raise ValueError(f"rope_parameters differ by layer type: pass one of {', '.join(section)}")
    known = {key: value for key, value in [*config.items(), *section.items()] if value is not None}
    try:
        head = known.get("head_dim") or known["hidden_size"] // known["num_attention_heads"]
        base = known.get("rope_theta", 10000.0)
        arguments = {"dims": int(head * known.get("partial_rotary_factor", 1)), "base": base}
        return arguments | _scaling(section.get("rope_type", section.get("type")), known, base)
    except KeyError as error:
        raise ValueError(f"the config has no {error}") from None


def _scaling(kind: str | None, known: dict[str, Any], base: float) -> dict[str, Any]:
    if kind in (None, "default"):
        return {}
    if kind == "linear":
        return {"scaling": linear(known["factor"])}
    if kind not in ("llama3", "yarn"):
        raise ValueError(f"rope_type {kind!r} is not supported; linear, llama3 and yarn are")
    context = known.get("original_max_position_embeddings") or known["max_position_embeddings"]
    if kind == "llama3":
        ends = known["low_freq_factor"], known["high_freq_factor"]
        return {"scaling": llama3(known["factor"], context, *ends)}
    factor = known.get("factor") or known["max_position_embeddings"] / context
    options = {key: known[key] for key in ("beta_fast", "beta_slow", "truncate") if key in known}
    return {
        "scaling": yarn(factor, context, base, **options),
        "attention_factor": yarn_attention_factor(known, factor),
    }
