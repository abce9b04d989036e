"""Gives the same configs to transformers and to `from_config`, and compares what they rotate.

`python -m tests.peers.rotary_sweep [MODEL_TYPE ...]` prints the counts and every disagreement.
"""

import collections
import copy
import inspect
import json
import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import transformers

from refopt import RotaryEncoding
from tests.peers.rotary_repairs import REPAIRS
from tests.peers.rotations import NotComparableError, rotations_of

NEAR, FAR = 47, 300
LAYERS = 6
# transformers rounds a frequency a few times in float32, and then its product with the position.
# Inputs are below 1.5 and attention factors below 2, so a pair has a length below 5.
TOLERANCE = 5 * FAR * 4 * 2.0**-24

# A model type is right only if it is right in each of these, where transformers runs them.
PLAIN_SPELLINGS = ("as saved", "all defaults", "another size", "another base")


class Verdict(NamedTuple):
    """`outcome` is "right", "refused", "misread" or "not comparable"."""

    outcome: str
    detail: str = ""


def spellings_of(model_type):
    """Configs of one model type by name, each with the farthest position to try."""
    bare = {"model_type": model_type, "num_hidden_layers": LAYERS} | REPAIRS.get(model_type, {})
    try:
        config = _built(bare)
    except NotComparableError:
        del bare["num_hidden_layers"]
        config = _built(bare)
    saved = _saved(config)
    section = saved.get("rope_parameters") or {}
    typed = any(isinstance(part, dict) for part in section.values())

    def with_section(changes, **beside):
        if not typed:
            return saved | beside | {"rope_parameters": _shape_of(section) | changes}
        parts = {name: part and _shape_of(part) | changes for name, part in section.items()}
        return saved | beside | {"rope_parameters": parts}

    hidden = type(config).attribute_map.get("hidden_size", "hidden_size")
    spellings = {
        "as saved": saved,
        "all defaults": bare,
        "another size": bare | {hidden: 2 * saved.get(hidden, 0)},
        "another base": _with_base(saved, 54321.0),
        "no base": bare | {"rope_parameters": {"rope_type": "default"}},
        "a fraction": with_section({"partial_rotary_factor": 0.5}),
        "other sections": with_section({"mrope_section": _other_sections(saved)}),
    }
    for old in OLD_KEYS:
        spellings[json.dumps(old)] = bare | old
    for name, scaling in _scalings(model_type, saved).items():
        old = {("type" if key == "rope_type" else key): value for key, value in scaling.items()}
        short = {"max_position_embeddings": 128}
        spellings[f"new {name}"] = with_section(scaling, **short)
        spellings[f"old {name}"] = bare | short | {"rope_theta": 54321.0, "rope_scaling": old}
        if name == "linear":
            spellings["old rope_type"] = spellings["old linear"] | {"rope_scaling": scaling}
        if name in ("dynamic", "longrope"):
            spellings[f"near {name}"] = spellings[f"new {name}"]
    return {name: (it, NEAR if name.startswith("near") else FAR) for name, it in spellings.items()}


# Each is tried on every model type. One that a family does not read must not be obeyed.
OLD_KEYS = [
    {"rope_theta": 54321.0},
    {"rope_theta": None},
    {"head_dim": 96},
    {"head_dim": None},
    {"partial_rotary_factor": 0.5},
    {"sliding_window": None},
    {"rotary_pct": 0.5, "rotary_emb_base": 54321},
    {"rotary_dim": 16},
    {"qk_rope_head_dim": 16},
    {"rope_interleave": False},
    {"rope_theta": 54321.0, "rope_local_base_freq": 321.0},
    {"global_rope_theta": 54321.0, "local_rope_theta": 321.0},
    {"global_head_dim": 64},
    {"layer_rope_theta": [321.0] * LAYERS},
]


def _saved(config):
    """The dict of its config.json, in which transformers writes infinity as a dict."""
    text = config.to_json_string(use_diff=False)
    return json.loads(text, object_hook=lambda d: float(d["__float__"]) if "__float__" in d else d)


def _with_base(config, base):
    """The config with every base in it replaced, wherever it stands."""
    if not isinstance(config, dict):
        return config
    return {
        key: base if key == "rope_theta" else _with_base(value, base)
        for key, value in config.items()
        if key != "layer_rope_theta"
    }


def _shape_of(section):
    kept = ("rope_theta", "partial_rotary_factor", "mrope_section")
    return {"rope_type": "default"} | {key: section[key] for key in kept if key in section}


def _pairs(saved):
    """Only for lists that must be as long as there are pairs. transformers rejects a wrong one."""
    for layer_type in [None, *saved.get("layer_types", [])]:
        try:
            return RotaryEncoding.from_config(saved, layer_type=layer_type).dims // 2
        except ValueError:
            continue
    return 32


def _other_sections(saved):
    pairs = _pairs(saved)
    return [pairs // 4, pairs // 4, pairs - 2 * (pairs // 4)]


def _scalings(model_type, saved):
    context = {"original_max_position_embeddings": 64}
    short, long = (np.linspace(1, top, _pairs(saved)).tolist() for top in (1.5, 4))
    longrope = {"rope_type": "longrope", "short_factor": short, "long_factor": long} | context
    if model_type == "phimoe":  # transformers never turns to its long_factor
        longrope |= {"long_factor": short, "short_mscale": 1.1, "long_mscale": 1.3}
    return {
        "linear": {"rope_type": "linear", "factor": 4.0},
        "yarn": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8.0} | context,
        "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
        | {"high_freq_factor": 4.0, **context},
        "dynamic": {"rope_type": "dynamic", "factor": 2.0},
        "alpha": {"rope_type": "dynamic", "factor": 1.0, "alpha": 1000.0},
        "longrope": longrope,
        "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0},
    }


def _built(config):
    try:
        return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    except Exception as error:
        raise NotComparableError(f"{type(error).__name__}: {error}") from None


def judge(config, farthest=FAR, from_config=RotaryEncoding.from_config, always_run=False):
    """Whether every layer that turns in transformers turns alike here, and no other does."""
    try:
        theirs = _built(config)
        theirs = getattr(theirs, "text_config", theirs)
        refusal = _refusal(config, getattr(theirs, "layer_types", None) or [], from_config)
        if refusal and not always_run:
            return Verdict("refused", refusal)
        rotations = rotations_of(theirs, farthest)
    except NotComparableError as error:
        return Verdict("not comparable", str(error))
    types = getattr(theirs, "layer_types", None) or []
    types = types if len(types) == len(rotations) else [None] * len(rotations)
    verdicts = []
    for layer_type in dict.fromkeys(types):
        own = [r for r, name in zip(rotations, types, strict=True) if r and name == layer_type]
        # Asked without a layer type, the answer must be right for all layers or be an error.
        for asked in dict.fromkeys(
            [layer_type, None] if own or not any(rotations) else [layer_type]
        ):
            try:
                rope = from_config(config, layer_type=asked, max_sequence_length=1)
            except (TypeError, ValueError) as error:
                if own and asked == layer_type:
                    verdicts.append(Verdict("refused", str(error)))
                continue
            verdicts += [_compare(rope, rotation) for rotation in own]
            if not own:
                verdicts.append(Verdict("misread", f"{layer_type} layers do not turn"))
    order = ["misread", "refused", "right"]
    return min(verdicts, key=lambda v: order.index(v.outcome), default=Verdict("right"))


def _refusal(config, layer_types, from_config):
    """The error, if no layer is given an encoding. The model then need not be run."""
    errors = []
    for layer_type in dict.fromkeys([None, *layer_types]):
        try:
            from_config(config, layer_type=layer_type, max_sequence_length=1)
            return None
        except (TypeError, ValueError) as error:
            errors.append(str(error))
    return errors[0]


def _compare(rope, rotation):
    try:
        error = abs(rope(rotation.x, positions=rotation.positions) - rotation.y).max()
    except ValueError as failure:
        return Verdict("misread", str(failure))
    return Verdict("right") if error < TOLERANCE else Verdict("misread", f"off by {error:.2g}")


def has_rotary_code(model_type):
    """Whether the source of a model type's folder speaks of rotary encoding at all."""
    config = Path(inspect.getfile(transformers.CONFIG_MAPPING[model_type]))
    sources = list(config.parent.glob("modeling_*.py")) or [config]
    return any(re.search(r"(?i)rotary|(?<![a-z])rope", s.read_text("utf-8")) for s in sources)


def is_wrapper(model_type):
    return "text_config" in transformers.CONFIG_MAPPING[model_type].sub_configs


def wrapper_spellings_of(model_type):
    """A wrapper as it is saved, with a text_config that names no type, and with none at all."""
    default = _built({"model_type": model_type})
    if default.text_config is None or not has_rotary_code(default.text_config.model_type):
        raise NotComparableError("its text model has no rotary code")
    inner = spellings_of(default.text_config.model_type)
    saved = _saved(default)
    unnamed = {key: value for key, value in inner["all defaults"][0].items() if key != "model_type"}
    return {
        "as saved": (saved | {"text_config": inner["as saved"][0]}, FAR),
        "all defaults": ({"model_type": model_type, "text_config": unnamed}, FAR),
        "flat": (unnamed | {"model_type": model_type, "rope_theta": 54321.0}, FAR),
    }


def verdicts_of(model_type):
    """A verdict for each spelling. If transformers cannot run the first, there are no others."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"):
        try:
            if not is_wrapper(model_type) and not has_rotary_code(model_type):
                raise NotComparableError("no rotary code")
            spellings = (wrapper_spellings_of if is_wrapper(model_type) else spellings_of)(
                model_type
            )
            config = _built(spellings["as saved"][0])
            if not any(rotations_of(getattr(config, "text_config", config), FAR)):
                raise NotComparableError("no layer turns")
        except (NotComparableError, KeyError) as error:
            return {"as saved": Verdict("not comparable", str(error))}
        return {
            name: judge(*spelling, always_run=name in PLAIN_SPELLINGS)
            for name, spelling in spellings.items()
        }


def outcome_of(verdicts):
    """One word for a whole model type."""
    plain = {verdicts[name].outcome for name in PLAIN_SPELLINGS if name in verdicts}
    if any(verdict.outcome == "misread" for verdict in verdicts.values()):
        return "misread"
    return next(word for word in ("refused", "right", "not comparable") if word in plain)


def main(model_types):
    types, configs = collections.Counter(), collections.Counter()
    for model_type in model_types:
        verdicts = verdicts_of(model_type)
        types["wrappers" if is_wrapper(model_type) else "models", outcome_of(verdicts)] += 1
        for name, (outcome, detail) in verdicts.items():
            configs[outcome] += 1
            if outcome != "right":
                print(
                    outcome, model_type, name, " ".join(detail.split())[:150], sep="\t", flush=True
                )
    print(f"model types: {dict(types)}\nconfigs: {dict(configs)}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(transformers.CONFIG_MAPPING.keys()))
