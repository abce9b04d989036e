"""Makes the optimizer that a run's settings describe."""

from collections.abc import Callable, Iterator
from typing import Any

import mlx.nn as nn
import mlx.optimizers
from mlx_lm.tuner.utils import build_schedule

import mlx_backend as optim
import refopt
from mlx_backend.lora.settings import Given, Settings
from mlx_backend.lora.yaml_file import whole_if_possible, with_known_keys
from mlx_backend.manifolds import counterpart
from mlx_backend.optimizers.base import optimizer_of
from mlx_backend.optimizers.hidden_layers import HiddenLayersOptimizer
from mlx_backend.optimizers.signatures import Shared
from refopt.registry import rule_named, rules
from refopt.trees import flatten
from refopt.validation import Count, NonNegative, choose, conform, field_types

RECIPE_KEYS = ("for_model", "adamw", "output")
SHARED_KEYS = [k for k in Shared.__annotations__ if k not in ("shard_state", "distributed_group")]
MLX_SCHEDULES = ("cosine_decay", "exponential_decay", "linear_schedule", "step_decay")
OUR_DIALECT = "refopt"


def optimizer_maker(settings: Settings) -> Callable[[nn.Module], optim.RuleOptimizer]:
    """Checks the optimizer's settings now, and makes it once the model has been loaded."""
    rule = rule_named(settings.optimizer)
    if rule is refopt.Twiddle:
        raise ValueError("Twiddle steps the unit complex numbers of an FFT, and no other weights")
    kind: Any = optimizer_of(rule)
    more = [*SHARED_KEYS, *(RECIPE_KEYS if issubclass(kind, HiddenLayersOptimizer) else ())]
    own = _arguments(rule, _sections(settings).get(settings.optimizer), more)
    if "learning_rate" in own:
        raise ValueError("learning_rate stands at the top of the file, and not in optimizer_config")
    recipe = {key: own.pop(key) for key in RECIPE_KEYS if key in own}
    is_recipe = conform("for_model", recipe.pop("for_model", False), bool)
    if recipe and not is_recipe:
        raise ValueError(f"{next(iter(recipe))} is a setting of the recipe: add for_model: true")
    if "adamw" in recipe:
        recipe["adamw"] = _arguments(refopt.AdamW, recipe["adamw"], ["lr_scale"])
    asked = own.pop("dialect", None) or (OUR_DIALECT if is_recipe else None)
    own["dialect"] = _dialect(rule, asked)
    groups = own.get("groups") or []
    own["groups"] = [_group(rule, g, asked) for g in (groups if type(groups) is list else [groups])]
    if own.get("state_dtype") in ("bfloat16", "int8"):
        own.setdefault("rounding", "stochastic")  # residuals would take back what this saves
    own.setdefault("skip_nonfinite", True)
    rate = _schedule(settings.lr_schedule) if settings.lr_schedule else settings.learning_rate
    optimizer = kind(learning_rate=rate, **own)

    def make(model: nn.Module) -> optim.RuleOptimizer:
        optimizer.settings.check_patterns(list(flatten(model.trainable_parameters())))
        return kind.for_model(model, rate, **recipe, **own) if is_recipe else optimizer

    return make


def unused(given: Given, settings: Settings) -> Iterator[str]:
    """Words for each setting that another one overrules. mlx-lm accepts those, so we must too."""
    for name, section in _sections(settings).items():
        if section and name != settings.optimizer:
            yield f"optimizer_config.{name} is not used, because optimizer is {settings.optimizer}."
    for key, cause in (("learning_rate", "lr_schedule"), ("data", "hf_dataset")):
        if key in given.values() and getattr(settings, cause):
            yield f"{key} is not used, because there is an {cause}."
    if "lora_parameters" in given.values() and not settings.lora_parameters:
        yield "lora_parameters is not used, because fine_tune_type is full."


def _sections(settings: Settings) -> dict[str, Any]:
    config, names = settings.optimizer_config, [name.lower() for name in rules()]
    known = {*rule_named(settings.optimizer).__dataclass_fields__, *SHARED_KEYS, "for_model"}
    if isinstance(config, dict) and (loose := sorted(config.keys() & known)):
        raise ValueError(
            f"in optimizer_config, {loose[0]} must be indented below '{settings.optimizer}:'"
        )
    if isinstance(config, dict):
        config = {str(k).replace("_", "").replace("-", ""): v for k, v in config.items()}
    return with_known_keys("optimizer_config", config, names)


def _arguments(rule: Any, section: Any, more: list[str]) -> dict[str, Any]:
    types = field_types(rule)
    own = with_known_keys(rule.__name__.lower(), section, dict.fromkeys([*types, *more]))
    for name, value in own.items():
        if name == "manifold":
            own[name] = _manifold(value)
        elif name == "loss_scaling" and isinstance(value, dict):
            scaling = with_known_keys(name, value, field_types(optim.LossScaling))
            own[name] = optim.LossScaling(**{k: whole_if_possible(v) for k, v in scaling.items()})
        elif name not in ("groups", "match", *RECIPE_KEYS):
            own[name] = _value(value)
    return own


def _value(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_value, value))
    if isinstance(value, str):
        return value.lower()
    return _schedule(value) if isinstance(value, dict) else whole_if_possible(value)


def _manifold(value: Any) -> Any:
    if isinstance(value, dict):
        return {pattern: _manifold(name) for pattern, name in value.items()}
    return counterpart(refopt.manifolds.manifold_named(str(value).replace("_", "")))


def _dialect(rule: Any, asked: str | None) -> str | None:
    """A rule that MLX has takes MLX's mathematics, so that tuned rates carry over."""
    if asked is None:
        return "mlx" if hasattr(mlx.optimizers, rule.__name__) else None
    name = choose(f"dialect of {rule.__name__}", str(asked), [OUR_DIALECT, *rule.DIALECTS])
    return None if name == OUR_DIALECT else name


def _group(main: Any, section: Any, dialect: str | None) -> optim.Group:
    named = {str(k).lower(): v for k, v in section.items()} if isinstance(section, dict) else {}
    if "match" not in named:
        raise ValueError(f'each group needs a match, such as "*.lora_b", got {section!r:.60}')
    rule = rule_named(str(named["rule"])) if "rule" in named else main
    own = _arguments(rule, section, ["match", "rule", "lr_scale", "dialect"])
    if "rule" in own or "dialect" in own:
        inherited = dialect if dialect in (None, *rule.DIALECTS) else OUR_DIALECT
        own |= {"like": _dialect(rule, own.pop("dialect", inherited)), "rule": rule}
    return optim.Group(**own)


def _schedule(section: Any) -> Callable[..., Any]:
    own = with_known_keys("a schedule", section, ["name", "arguments", "warmup", "warmup_init"])
    if "name" not in own or not isinstance(own.get("arguments"), list) or not own["arguments"]:
        raise ValueError("a schedule needs a name, and a list of arguments")
    own["name"] = choose("schedule", str(own["name"]), [*MLX_SCHEDULES, "warmup_stable_decay"])
    conform("a schedule's arguments", own["arguments"], tuple[NonNegative, ...])
    conform("warmup", whole_if_possible(own.get("warmup", 0)), Count)
    conform("warmup_init", own.get("warmup_init", 0), NonNegative)
    if own["name"] in MLX_SCHEDULES:
        return build_schedule(own)
    if "warmup" in own or "warmup_init" in own:
        raise ValueError("warmup_stable_decay has its warm-up among its arguments")
    return optim.warmup_stable_decay(*map(whole_if_possible, own["arguments"]))
