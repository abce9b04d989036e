"""Refuses an attribute that looks like a setting and would have no effect."""

import difflib
from collections.abc import Collection
from typing import Any

from mlx_backend.optimizers.signatures import Shared
from refopt.registry import rules

OTHER_NAMES = {"lr": "learning_rate", "wd": "weight_decay", "schedule": "learning_rate"}
OTHER_NAMES |= {"epsilon": "eps", "clipnorm": "max_tensor_norm", "param_groups": "groups"}


def refuse_idle_attribute(optimizer: Any, name: str, settings: Collection[str]) -> None:
    """Raise for a misspelt setting, or for another optimizer's. Any other name is the user's."""
    if name.startswith("_") or hasattr(type(optimizer), name):
        return
    known, kind = _all_settings(), type(optimizer).__name__
    if name in ("shard_state", "distributed_group", "loss_scaling"):
        raise AttributeError(f"{name} cannot change once the optimizer is made")
    own = [*settings, *(Shared.__annotations__ if settings else ()), "learning_rate"]
    meant = [OTHER_NAMES[name]] if name in OTHER_NAMES else []
    meant = meant or difflib.get_close_matches(name, own, n=1, cutoff=0.78)
    if meant or name in known:
        hint = f". Did you mean {meant[0]}?" if meant else ""
        hint = hint if settings else ": set it on the optimizers in `optimizers`"
        raise AttributeError(f"{kind} has no setting {name!r}{hint}")


def _all_settings() -> frozenset[str]:
    of_rules = (rule.__dataclass_fields__ for rule in rules().values())
    return frozenset(Shared.__annotations__).union(*of_rules, ["lr_scale"])
