"""From a Hugging Face config to the arguments of `RotaryEncoding`: the right ones, or an error."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from refopt.rotary.config.families import language_model_of
from refopt.rotary.config.layers import WITHOUT_ATTENTION, layers_of
from refopt.rotary.config.other_keys import check_other_keys
from refopt.rotary.config.reading import Reading, read
from refopt.rotary.config.scalings import scaling_arguments
from refopt.validation import Positive, conform


def arguments_from(
    config: Mapping[str, Any], layer_type: str | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments for the layers of this type. The caller's `options` come before them."""
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict, as json.load gives it, got {config!r:.60}")
    config, family = language_model_of(config)
    layers = [(layer.type, layer.turns and read(layer)) for layer in layers_of(config, family)]
    reading = _choose(layers, conform("layer_type", layer_type, str | None))
    check_other_keys(config, family, [found for _, found in layers if found])
    if "base" in options:  # YaRN's blend depends on it
        reading = replace(reading, base=conform("base", options["base"], Positive))
    if not (pairing := options.get("pairing", reading.pairing)):
        raise ValueError(
            f"the pairing of the model_type {config.get('model_type')!r:.60} is not known: pass "
            'pairing="halves" or pairing="adjacent"'
        )
    shape = {"dims": reading.dims, "side": reading.side, "axes": reading.axes, "pairing": pairing}
    return shape | scaling_arguments(reading, family.backward) | dict(options)


def _choose(layers: list[tuple[str | None, Any]], layer_type: str | None) -> Reading:
    """The one encoding that the layers of this type have, or all layers that have any."""
    if layer_type is not None:
        types = list(dict.fromkeys(name for name, _ in layers))
        # A config that does not list the types of its layers speaks for every type of attention.
        attends = layer_type.endswith(("_attention", "hybrid"))
        attends &= layer_type not in WITHOUT_ATTENTION
        if layer_type not in types and not (attends and None in types):
            known = "a type of attention" if None in types else f"one of {types}"
            raise ValueError(f"layer_type must be {known}, got {layer_type!r:.60}")
        wanted = layer_type if layer_type in types else None
        layers = [(name, reading) for name, reading in layers if name == wanted]
    chosen = [(name, reading) for name, reading in layers if reading]
    if not chosen:
        which = f"{layer_type} layers" if layer_type else "layers"
        raise ValueError(f"the {which} of this model have no rotary encoding")
    if all(reading == chosen[0][1] for _, reading in chosen):
        return chosen[0][1]
    if len(turning := list(dict.fromkeys(name for name, _ in chosen))) > 1:
        raise ValueError(f"the encoding differs by layer: pass a layer_type out of {turning}")
    raise ValueError("layers of one type differ in their encoding: construct each one yourself")
