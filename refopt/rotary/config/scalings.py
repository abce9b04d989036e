"""From the scaling that a config names to the arguments of `RotaryEncoding`."""

import math
from collections.abc import Callable
from typing import Any

from refopt import rotary_scaling
from refopt.rotary.config.reading import Reading
from refopt.validation import NonNegative, Positive, PositiveCount, conform

# Any section may have these. The first two are read elsewhere, and the others turn nothing.
INERT = {
    "max_position_embeddings",
    "original_max_position_embeddings",
    "llama_4_scaling_beta",
    "finetuned",
}


class _Section:
    """Hands out the settings of a scaling, checked, and knows which are left."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self.left = reading, reading.scaling.keys() - INERT

    def optional(self, key: str, annotation: Any = Positive) -> Any:
        self.left.discard(key)
        return conform(key, self.reading.scaling.get(key), annotation | None)

    def given(self, **annotations: Any) -> dict[str, Any]:
        values = {key: self.optional(key, annotation) for key, annotation in annotations.items()}
        return {key: value for key, value in values.items() if value is not None}

    def required(self, key: str, annotation: Any = Positive) -> Any:
        return self._present(key, self.optional(key, annotation), annotation)

    def longest(self) -> int:
        return self._present("max_position_embeddings", self.reading.lengths[0], PositiveCount)

    def context(self) -> int:
        if (original := self.reading.lengths[1]) is None:
            return self.longest()
        return conform("original_max_position_embeddings", original, PositiveCount)

    def factor(self) -> float:
        return self.optional("factor") or self.longest() / self.context()

    def _present(self, key: str, value: Any, annotation: Any) -> Any:
        if value is None:
            raise ValueError(f"{self.reading.kind} scaling needs {key}, which the config lacks")
        return conform(key, value, annotation)


def scaling_arguments(reading: Reading, backward: bool) -> dict[str, Any]:
    """The base, the scaling and the attention factor."""
    if reading.kind not in KINDS:
        known = ", ".join(kind for kind in KINDS if " " not in kind)
        raise ValueError(f"rope_type {reading.kind!r:.60} is not supported; these are: {known}")
    section = _Section(reading)
    arguments: dict[str, Any] = {"base": reading.base} | KINDS[reading.kind](section)
    if section.left:
        keys = ", ".join(sorted(map(str, section.left)))
        raise ValueError(f"{keys} is not understood with the rope_type {reading.kind!r}")
    if backward:
        scaling = arguments.get("scaling") or rotary_scaling.linear(1)
        if isinstance(scaling, rotary_scaling.LengthScaling):
            raise ValueError(f"{reading.kind} scaling is not supported in this family")
        arguments["scaling"] = lambda theta: -scaling(theta)
    return arguments


def _default(section: _Section) -> dict[str, Any]:
    if section.optional("factor") not in (None, 1):
        raise ValueError("the config gives a factor, and no rope_type that would use it")
    return {}


def _linear(section: _Section) -> dict[str, Any]:
    return {"scaling": rotary_scaling.linear(section.required("factor"))}


def _llama3(section: _Section) -> dict[str, Any]:
    factor, low, high = map(section.required, ("factor", "low_freq_factor", "high_freq_factor"))
    return {"scaling": rotary_scaling.llama3(factor, section.context(), low, high)}


def _yarn(section: _Section) -> dict[str, Any]:
    factor, blend = section.factor(), section.given(beta_fast=Positive, beta_slow=Positive)
    blend |= section.given(truncate=bool)
    gains = section.given(attention_factor=Positive, mscale=NonNegative, mscale_all_dim=NonNegative)
    return {
        "scaling": rotary_scaling.yarn(factor, section.context(), section.reading.base, **blend),
        "attention_factor": rotary_scaling.yarn_attention_factor(gains, factor),
    }


def _longrope(section: _Section) -> dict[str, Any]:
    short, long = (
        section.required(key, tuple[Positive, ...]) for key in ("short_factor", "long_factor")
    )
    context, factor = section.context(), section.optional("factor")
    gain, long_gain = section.optional("attention_factor"), None
    if section.reading.kind == "longrope with mscale":
        gain, long_gain = map(section.required, ("short_mscale", "long_mscale"))
    if gain is None:
        stretch = max(factor or section.factor(), 1)
        gain = math.sqrt(1 + math.log(stretch) / math.log(max(context, 2)))
    scaling = rotary_scaling.LongRope(short, long, context, long_gain)
    return {"scaling": scaling, "attention_factor": gain}


def _dynamic(section: _Section) -> dict[str, Any]:
    return {"scaling": rotary_scaling.DynamicNtk(section.required("factor"), section.longest())}


def _alpha(section: _Section) -> dict[str, Any]:
    """Hunyuan's fixed NTK scaling, which slows the last pair by `alpha`."""
    section.left -= {
        "factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
    }  # it reads none
    dims = conform("dims − 2", section.reading.dims - 2, PositiveCount) + 2
    return {"base": section.reading.base * section.required("alpha") ** (dims / (dims - 2))}


def _proportional(section: _Section) -> dict[str, Any]:
    fraction, factor = section.required("fraction"), section.optional("factor") or 1.0
    return {"scaling": rotary_scaling.proportional(fraction, factor)}


KINDS: dict[str, Callable[[_Section], dict[str, Any]]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "dynamic": _dynamic,
    "proportional": _proportional,
    # A config cannot name these two. A family's `kinds` leads to them.
    "longrope with mscale": _longrope,
    "dynamic with alpha": _alpha,
}
