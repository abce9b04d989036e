"""Splits a config into what it says about each layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from refopt.rotary.config.families import Family
from refopt.validation import conform

WITHOUT_ATTENTION = frozenset({"linear_attention", "mamba", "conv", "mlp", "moe"})
# Lists with an entry for each layer. A layer whose entry in one of the switches is 0 does not turn.
SWITCHES = ("no_rope_layers", "layer_rope_theta")
LISTS = (*SWITCHES, "rope_theta", "partial_rotary_factors")


class Layer(NamedTuple):
    """A config as one layer sees it. Its `type` is None if the config names none.

    Attributes:
        section: The layer's part of `rope_parameters`, or the older `rope_scaling`.
        assumed: Whether that is the family's, because the config has none.
        own_section: Whether it belongs to a type of layer, and not to the whole model.
    """

    type: str | None
    turns: bool
    config: dict[str, Any]
    family: Family
    section: Mapping[str, Any]
    assumed: bool
    own_section: bool


def layers_of(config: dict[str, Any], family: Family) -> list[Layer]:
    """Every layer if the config lists them, and otherwise one of each type."""
    given = _section_of(config)
    by_type = any(isinstance(part, Mapping) for part in given.values())
    if by_type:
        given = _sections_by_type(given, config, family)
    types: Any = conform("layer_types", config.get("layer_types"), tuple[str, ...] | None)
    lists = {key: config[key] for key in LISTS if isinstance(config.get(key), list) and config[key]}
    changes = _changes_by_layer(config)
    if not types:
        types = list(family.layers or (given if by_type else ())) or [None]
        if (lists.keys() - SWITCHES or changes) or (lists and types != [None]):
            key = "per_layer_config" if changes else next(iter(lists))
            raise ValueError(f"the config has {key} for each layer, so it needs layer_types")
        types *= min(map(len, lists.values()), default=1)
    for key, entries in lists.items():
        if len(entries) < len(types):
            raise ValueError(f"{key} has {len(entries)} entries for {len(types)} layers")
    views = (
        config | {key: entries[index] for key, entries in lists.items()} | changes.get(index, {})
        for index in range(len(types))
    )
    layers = [
        _layer(name, view, family, given, by_type) for name, view in zip(types, views, strict=True)
    ]
    if None in types:  # the family knows of types that this config does not list
        unlisted = config | dict.fromkeys(SWITCHES)
        layers += [_layer(name, unlisted, family, given, by_type) for name in family.unrotated]
    return layers


def _section_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    new, old = (
        conform(key, config.get(key), Mapping | None) for key in ("rope_parameters", "rope_scaling")
    )
    if new and old and new != old:
        raise ValueError("the config has both rope_parameters and rope_scaling: keep only one")
    return new or old or {}


def _sections_by_type(
    given: Mapping[str, Any], config: Mapping[str, Any], family: Family
) -> dict[str, Any]:
    if family.known and not family.layers:
        raise ValueError(f"{config['model_type']} models have no rope_parameters by layer type")
    left_over = ("rope_type", "rope_theta")  # which transformers writes there, and never reads
    return {
        name: conform(f"rope_parameters[{name!r:.60}]", part, Mapping | None)
        for name, part in given.items()
        if name not in left_over
    }


def _changes_by_layer(config: Mapping[str, Any]) -> dict[int, Any]:
    changes = conform("per_layer_config", config.get("per_layer_config") or {}, dict[Any, dict])
    for index, change in changes.items():
        if not str(index).isdecimal():
            raise ValueError(f"per_layer_config must have layer numbers as keys, got {index!r:.60}")
        for key in change.keys() - {"qk_rope_head_dim"}:
            if "rope" in str(key) or "rotary" in str(key):
                raise ValueError(f"{key} in per_layer_config is not understood")
    return {int(index): change for index, change in changes.items()}


def _layer(
    name: str | None,
    config: dict[str, Any],
    family: Family,
    given: Mapping[str, Any],
    by_type: bool,
) -> Layer:
    own = dict(family.layers.get(name or "", {}))
    if "per_layer_config" in config:  # which replaces the older keys for the width of some layers
        own = {key: value for key, value in own.items() if key not in ("head", "head_keys")}
    if by_type:
        own.pop("scaling_defaults", None)
    typed, family = bool(family.layers) or by_type, replace(family, **own)
    turns, section = _turns(name, config, family), given
    if by_type:
        label = family.label or name
        if turns and label not in given:
            raise ValueError(f"rope_parameters has no section for {label}")
        section, turns = given.get(label or "") or {}, turns and given[label or ""] is not None
    elif turns and family.layers and name not in family.layers:
        raise ValueError(f"{config['model_type']} models have no {name!r:.60} in layer_types")
    elif given and family.layers:
        if not any(config.get(key) for key in family.shared_keys):
            raise ValueError(f"{config['model_type']} models need rope_parameters by layer type")
        if "type" in given and "rope_type" not in given and not family.label:
            raise ValueError("transformers ignores type in this rope_scaling: call it rope_type")
        section = given if family.scaled else {}
    return Layer(
        name, turns, config, family, section if given else family.section, not given, typed
    )


def _turns(name: str | None, config: Mapping[str, Any], family: Family) -> bool:
    if name in WITHOUT_ATTENTION:
        return False
    if switches := [config[key] for key in SWITCHES if config.get(key) not in (None, [])]:
        return all(switches)
    if family.turns_without_window is not None and config.get("sliding_window", True) is None:
        return family.turns_without_window
    return name not in family.unrotated
