"""What a config leaves unsaid, because it is in the code of the model's family."""

import functools
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from refopt.validation import conform


@dataclass(frozen=True)
class Family:
    """One row of `families.toml`. The defaults here are the commonest values.

    A field that ends in `_keys` lists the keys of a config that the family reads for a value.

    Attributes:
        known: Whether the table has this family.
        pairing: As in `RotaryEncoding`, like `side`.
        pairing_keys: Keys that choose adjacent pairs if true, and halves if false.
        backward: Whether pairs turn the other way.
        size: The hidden size and the number of heads, where the config leaves them out.
        widening: How many times as wide as the hidden size the heads are together.
        head: The width of a head where the config leaves it out, if not their quotient.
        base: The base where the config leaves it out.
        fraction: The part of a head that turns. If None, the family reads no such setting.
        dims: How many channels turn, for a family that counts them.
        section: What stands in for `rope_parameters` if the config has none.
        unread: Keys that other families obey and this one ignores, so that they are errors.
        shared_keys: For a family with `layers`, the keys that may hold one section for all types.
        scaled: Whether such a section applies to this type of layer.
        scaling_defaults: By kind of scaling, what the family adds to a section for all layers.
        kinds: The family's own names for kinds of scaling.
        order: How the coordinates of a position share the pairs, in shares of `sections`.
        layers: For each type of layer with an encoding of its own, the fields that differ.
        label: The name of a layer's section in `rope_parameters`, if it is not the layer's type.
        unrotated: The types of attention layer that have no rotary encoding.
        turns_without_window: Whether all layers turn or none, if `sliding_window` is null.
        only_if: Values that the config must have, or the model is not rotary as we know it.
        defaults: Other values that the family assumes.
    """

    known: bool = True
    pairing: str | None = "halves"
    pairing_keys: Sequence[str] = ()
    side: str = "first"
    backward: bool = False
    size: Sequence[int | None] = (None, None)
    hidden_keys: Sequence[str] = ("hidden_size",)
    heads_keys: Sequence[str] = ("num_attention_heads",)
    widening: int = 1
    head: int | None = None
    head_keys: Sequence[str] = ("head_dim",)
    base: float = 10000.0
    base_keys: Sequence[str] = ("rope_theta",)
    fraction: float | None = None
    fraction_keys: Sequence[str] = ("partial_rotary_factor",)
    dims: int | None = None
    dims_keys: Sequence[str] = ()
    length_keys: Sequence[str] = ("max_position_embeddings",)
    section: Mapping[str, Any] = field(default_factory=dict)
    unread: Sequence[str] = ()
    shared_keys: Sequence[str] = ()
    scaled: bool = True
    scaling_defaults: Mapping[str, Any] = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)
    order: str | None = None
    sections: Sequence[int] = ()
    layers: Mapping[str, Any] = field(default_factory=dict)
    label: str | None = None
    unrotated: Sequence[str] = ()
    turns_without_window: bool | None = None
    only_if: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)


# A family that the table lacks may use any spelling that some other family uses.
UNKNOWN = Family(
    known=False,
    pairing=None,
    pairing_keys=(
        "rope_interleave",
        "rope_interleaved",
        "rotary_emb_interleaved",
        "rope_traditional",
    ),
    hidden_keys=("hidden_size", "n_embd", "d_model"),
    heads_keys=("num_attention_heads", "n_head", "n_heads"),
    head_keys=("qk_rope_head_dim", "head_dim", "attention_head_dim", "kv_channels"),
    base_keys=("rope_theta", "rotary_emb_base", "rotary_embedding_base"),
    fraction=1.0,
    fraction_keys=("partial_rotary_factor", "rotary_pct", "rotary_emb_fraction"),
    dims_keys=("rotary_dim",),
    kinds={"su": "longrope"},
)


@functools.cache
def table() -> dict[str, Any]:
    """The contents of `families.toml`, with each list of names as a set."""
    data = tomllib.loads(resources.files(__package__).joinpath("families.toml").read_text("utf-8"))
    for group in ("refused", "wrappers"):
        data[group] = {key: set(names.split()) for key, names in data[group].items()}
    return data


def language_model_of(config: Mapping[str, Any]) -> tuple[dict[str, Any], Family]:
    """The part of a config that describes the text, with its family's defaults, and that family."""
    name = conform("model_type", config.get("model_type"), str | None)
    inner = _listing("wrappers", name)
    if (text := config.get("text_config")) is not None:
        conform("text_config", text, Mapping)
        if name not in table()["rotating_outside"].split():
            _check_repeats(config, text)
        config = {**table()["text_defaults"].get(name, {}), **text}
        name = conform("model_type", text.get("model_type"), str | None) or inner
        name = _listing("wrappers", name) or name
    elif inner:
        if name not in table()["flat"].split():
            raise ValueError(f"a {name} config needs its text_config")
        name = inner
    if reason := _listing("refused", name):
        raise ValueError(f"{name} models {reason}")
    row = table()["families"].get(name)
    family = UNKNOWN if row is None else Family(**row)
    config = {**family.defaults, **config, "model_type": name}
    for key, needed in family.only_if.items():
        if config.get(key) != needed:
            raise ValueError(
                f"with {key}={config.get(key)!r:.60}, {name} models have no rotary encoding that "
                f"can be read; it must be {needed!r}"
            )
    for key in family.unread:
        if config.get(key):
            raise ValueError(f"transformers ignores {key} in a {name} config: remove it")
    return config, family


def _check_repeats(outer: Mapping[str, Any], text: Mapping[str, Any]) -> None:
    """Beside a text_config, the older keys at the top have no effect, so they must repeat it."""

    def settings(config: Mapping[str, Any]) -> dict[str, Any]:
        section = config.get("rope_parameters") or config.get("rope_scaling") or {}
        found = {"rope_theta": config.get("rope_theta"), **conform("rope_scaling", section, dict)}
        return {k: v for k, v in found.items() if v is not None and k not in ("type", "rope_type")}

    inside = settings(text)
    for key, value in settings(outer).items():
        if inside.get(key) != value:
            raise ValueError(
                f"{key}={value!r:.60} has no effect outside text_config: move it there"
            )


def _listing(group: str, name: str | None) -> str | None:
    """The key in this part of the table whose list has the name."""
    return next((key for key, names in table()[group].items() if name in names), None)
