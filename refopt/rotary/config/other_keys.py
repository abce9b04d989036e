"""A key about the rotation that was not read must agree with what was, or it is an error."""

import re
from collections.abc import Mapping
from typing import Any

from refopt.rotary.config.families import UNKNOWN, Family
from refopt.rotary.config.reading import Reading

ABOUT_ROTATION = re.compile(
    r"rotary|(?<!p)rope(?![a-z])|ntk|yarn|alibi|position_embeddings?_type", re.IGNORECASE
)
# Other parts of a config, such as an image encoder's, have a rotation of their own.
ABOUT_ATTENTION = re.compile(r"^(attn|attention)_")

# These are read elsewhere, or say which layers and tensors turn and not how.
ACCOUNTED_FOR = {
    "rope_parameters",
    "rope_scaling",
    "no_rope_layers",
    "no_rope_layer_interval",
    "rotary_value",
    "indexer_rope_interleave",
    "ignore_keys_at_rope_validation",
}
# With these values, a key asks for nothing that is not done anyway.
HARMLESS: dict[str, list[Any]] = {
    "alibi": [False],
    "use_alibi": [False],
    "use_mrope": [False],
    "use_dynamic_ntk": [False],
    "rotary": [True],
    "use_rope": [True],
    "position_embedding_type": ["rope", "rotary"],
    "position_embeddings_type": ["rope", "rotary"],
}


def check_other_keys(config: Mapping[str, Any], family: Family, readings: list[Reading]) -> None:
    """Raise for the first key that concerns the rotation and has had no effect."""
    settled = ACCOUNTED_FOR.union(family.only_if, *(reading.used for reading in readings))
    for row in family.layers.values():  # the config may have no layer of such a type
        settled.update(row.get("base_keys", family.base_keys))
    entries = [(str(key), key, value) for key, value in config.items() if key not in settled]
    for name, part in config.items():
        if isinstance(part, Mapping) and ABOUT_ATTENTION.search(str(name)):
            entries += [(f"{name}.{key}", key, value) for key, value in part.items()]
    for path, key, value in entries:
        if value is None or not ABOUT_ROTATION.search(str(key)):
            continue
        if not any(_agrees(key, value, reading, config) for reading in readings):
            otherwise = ", or else repeat it at the top" * (path != str(key))
            raise ValueError(
                f"the config's {path}={value!r:.60} is not understood for the model_type "
                f"{config['model_type']!r:.60}: remove the key if the model does not use it"
                + otherwise
            )


def _agrees(key: str, value: Any, reading: Reading, config: Mapping[str, Any]) -> bool:
    if key in UNKNOWN.base_keys:
        return value == reading.base
    if key == "layer_rope_theta":
        return isinstance(value, list) and all(base in (0, reading.base) for base in value)
    if key in UNKNOWN.fraction_keys and isinstance(value, int | float) and 0 < value <= 1:
        by_width = any(int(head * value) == reading.dims for head in reading.heads)
        return by_width or value == reading.scaling.get("fraction")
    if key in (*UNKNOWN.dims_keys, "qk_rope_head_dim"):
        return value == reading.dims
    if key in UNKNOWN.pairing_keys:
        return value is (reading.pairing == "adjacent")
    if key == "rope_scaling_layers":
        everywhere = list(range(len(value))) if isinstance(value, list) else None
        layers = config.get("num_hidden_layers")
        return reading.kind == "default" or (value == everywhere and len(value) == layers)
    if key == "position_embedding_type" and value == "rope_gptj":
        return reading.pairing == "adjacent"
    if key == "position_embedding_type" and value == "absolute":  # a leftover that it never reads
        return str(config["model_type"]).startswith("modernbert")
    return value in HARMLESS.get(key, ())
