"""Reads the width, the base, the pairing and the coordinates of one layer's encoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from refopt.rotary.axes import Sections, interleaved, sectioned
from refopt.rotary.config.layers import Layer
from refopt.validation import Positive, Range, conform

Width = Annotated[int, Range(1, 2**16)]

# The keys of a section that are read here, and so are no part of its scaling.
SHAPE_KEYS = frozenset(
    {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
    | {"mrope_section", "mrope_interleaved", "interleaved"}
)


@dataclass(frozen=True)
class Reading:
    """One layer's encoding, as plain values that can be compared.

    Attributes:
        kind: The kind of scaling, such as "yarn", whose settings are in `scaling`.
        lengths: The config's `max_position_embeddings`, and its original one.
        heads: The widths that a fraction in this config can refer to.
        used: The keys of the config that gave these values.
    """

    dims: int
    base: float
    pairing: str | None
    side: str
    axes: tuple[int, ...] | None
    kind: str
    scaling: dict[str, Any]
    lengths: tuple[Any, Any]
    heads: tuple[int, ...] = field(compare=False)
    used: set[str] = field(compare=False)


class _Keys:
    """Looks values up in a config, and remembers which keys gave one."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config, self.used = config, set[str]()

    def first(self, keys: Sequence[str], annotation: Any, default: Any = None) -> Any:
        for key in keys:
            if self.config.get(key) is not None:
                self.used.add(key)
                return conform(key, self.config[key], annotation)
        return default


def read(layer: Layer) -> Reading:
    """The encoding of a layer that has one."""
    family, keys = layer.family, _Keys(layer.config)
    section = {key: value for key, value in layer.section.items() if value is not None}
    kind = _kind(layer, section)
    scaling = {key: value for key, value in section.items() if key not in SHAPE_KEYS}
    scaling = family.scaling_defaults.get(kind, {}) | scaling
    if kind == "dynamic" and scaling.get("alpha"):
        kind = family.kinds.get("dynamic with alpha", kind)
    if layer.own_section and scaling.get("truncate") is False:
        raise ValueError("transformers ignores truncate in the section of a layer type: remove it")

    head, base = _head(layer, keys), _base(layer, keys)
    heads = head, head + keys.first(["qk_nope_head_dim"], int, 0), keys.first(["head_dim"], int, 0)
    fraction = _setting(layer, keys, "partial_rotary_factor", family.fraction_keys)
    if kind == "proportional":
        dims, scaling["fraction"] = head, fraction or family.fraction or 1.0
    else:
        dims = _dims(layer, keys, heads, fraction)
    if dims % 2:
        if kind not in ("default", "linear", "llama3") or dims in (1, head):
            raise ValueError(f"the config turns {dims} channels, which is an odd number")
        # transformers adds a channel, and keeps the frequencies of the odd width.
        dims, base = dims + 1, base ** ((dims + 1) / dims)

    latent = not family.known and "qk_rope_head_dim" in keys.used
    side, axes = "last" if latent else family.side, _axes(layer, section, kind, dims // 2)
    pairing, lengths = _pairing(layer, keys), _lengths(layer)
    return Reading(dims, base, pairing, side, axes, kind, scaling, lengths, heads, keys.used)


def _kind(layer: Layer, section: dict[str, Any]) -> str:
    names = [conform(key, section[key], str) for key in ("rope_type", "type") if key in section]
    kinds = [({"mrope": "default"} | dict(layer.family.kinds)).get(name, name) for name in names]
    if len(set(kinds)) > 1:
        raise ValueError(f"the scaling has both type={names[1]!r} and rope_type={names[0]!r}")
    return kinds[0] if kinds else "default"


def _setting(layer: Layer, keys: _Keys, name: str, outside: Sequence[str]) -> float | None:
    """A number from the section, or else from beside it."""
    inside = conform(name, layer.section.get(name), Positive | None)
    if inside and layer.assumed:  # a key beside it is then left unused, and must agree
        return inside
    beside = keys.first(outside, Positive)
    return inside or beside


def _head(layer: Layer, keys: _Keys) -> int:
    family = layer.family
    if head := keys.first(family.head_keys, Width):
        return head
    if family.head and "qk_rope_head_dim" in family.head_keys:
        # Here head_dim is either the part that turns, or if it is wider, the whole head.
        return min(family.head, keys.first(["head_dim"], Width, family.head))
    if family.head and not any(key in layer.config for key in family.head_keys):
        return family.head
    hidden = keys.first(family.hidden_keys, Annotated[int, Range(1, 2**31)], family.size[0])
    heads = keys.first(family.heads_keys, Width, family.size[1])
    if not (hidden and heads):
        raise ValueError(
            f"the config needs head_dim, or {family.hidden_keys[0]} and {family.heads_keys[0]}"
        )
    return conform("the width of a head", family.widening * hidden // heads, Width)


def _base(layer: Layer, keys: _Keys) -> float:
    family, config = layer.family, layer.config
    if "layer_rope_theta" in family.base_keys and config.get("layer_rope_theta"):
        keys.used.add("rope_theta")
        return keys.first(["layer_rope_theta"], Positive)
    base = _setting(layer, keys, "rope_theta", family.base_keys)
    said = layer.section if "rope_theta" in layer.section or base else config
    if family.known and said.get("rope_theta", True) is None:
        raise ValueError("rope_theta is null, so this model has no rotary encoding")
    is_given = not layer.assumed and (family.scaled or layer.section)
    if not base and family.layers and is_given and not family.base_keys:
        raise ValueError(f"rope_parameters has no rope_theta for {layer.type}")
    return base or family.base


def _dims(layer: Layer, keys: _Keys, heads: tuple[int, ...], fraction: float | None) -> int:
    family, head = layer.family, heads[0]
    if family.fraction is None:
        dims = keys.first(family.dims_keys, Width, family.dims or head)
        if fraction and dims not in [int(width * fraction) for width in heads]:
            raise ValueError(
                f"{layer.config['model_type']} models turn {dims} channels, which does not agree "
                f"with a partial_rotary_factor of {fraction}"
            )
    elif fraction and fraction > 1:
        raise ValueError(f"partial_rotary_factor must be at most 1, got {fraction}")
    elif fraction:
        dims = int(head * fraction)
    else:
        dims = keys.first(family.dims_keys, Width, int(head * family.fraction))
    if not 0 < dims <= head:
        raise ValueError(f"the config turns {dims} channels in a head of {head}")
    return dims


def _pairing(layer: Layer, keys: _Keys) -> str | None:
    family = layer.family
    adjacent = keys.first(family.pairing_keys, bool)
    if adjacent is None and not (family.known and layer.config.keys() & set(family.pairing_keys)):
        return family.pairing
    return "adjacent" if adjacent else "halves"


def _lengths(layer: Layer) -> tuple[Any, Any]:
    name, config = "original_max_position_embeddings", layer.config
    inside, beside = layer.section.get(name), config.get(name)
    original = inside if layer.own_section else beside or inside
    longest = (config[key] for key in layer.family.length_keys if key in config)
    return next(longest, None), original


def _axes(layer: Layer, section: dict[str, Any], kind: str, pairs: int) -> tuple[int, ...] | None:
    family, order = layer.family, layer.family.order
    sections = conform("mrope_section", section.get("mrope_section"), Sections | None)
    flags = {k: conform(k, section[k], bool) for k in section if k.endswith("interleaved")}
    if sections and not family.known:
        order = "interleaved" if any(flags.values()) else "sectioned"
    for key, flag in flags.items():
        if flag != (order == "interleaved"):
            raise ValueError(f"{key}={flag} does not agree with how this family shares its pairs")
    if sections and order in (None, "row and column"):
        raise ValueError(f"mrope_section is not understood for {layer.config['model_type']} models")
    if order is None:
        return None
    if order == "row and column":
        return tuple(pair % 2 for pair in range(pairs))
    sections = sections or family.sections
    if family.known and len(sections) != 3:
        raise ValueError(f"mrope_section must have 3 entries, got {len(sections)}")
    if order == "interleaved":
        return interleaved(sections, pairs)
    if sum(sections) != pairs:
        raise ValueError(f"mrope_section {list(sections)} must add up to {pairs} pairs")
    if order == "sectioned":
        return sectioned(sections)
    rows, columns, times = sections
    if rows != columns or kind != "default":
        raise ValueError("this family's mrope_section needs equal first entries, and no scaling")
    return (1, 2) * rows + (0,) * times
