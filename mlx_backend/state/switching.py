"""Changes the switches of an optimizer that has state, and loses no moment by it.

A moment that is switched off waits among the user's own entries, where it is saved with the run
and can be deleted. It comes back when it is switched on again. The weights of `ema` and `lookahead`
do not wait, since they would by then be far from the parameters.
"""

from collections.abc import Container
from typing import Any

import refopt
from mlx_backend.contract.fields import decoded
from mlx_backend.state import editing
from mlx_backend.state.store import StateStore
from refopt import trees
from refopt.arrays import Kind
from refopt.state import ADD_ON_ARRAYS

SWITCHED_OFF = "switched_off"


def switch(store: StateStore, settings: refopt.Optimizer) -> None:
    """Lay the state out for these settings."""
    editing.settle(store)
    waiting, states = _waiting(store), store.unpacked()
    for (path, shape, _, group, _, partial), _, _, fields in states:
        rules = store.members[path].rule, settings.rule_for(path, group)[0]
        old, new = (rule.blank_state(shape).arrays() for rule in rules)
        if resized := [
            name for name in old.keys() & new.keys() if old[name].shape != new[name].shape
        ]:
            raise ValueError(
                f"this setting would change the shape of {resized[0]} for parameter {path!r}. "
                "Drop that parameter's state first"
            )
        # Other arrays may mean nothing without it, as SOAP's moments do without their basis.
        for name in rules[0].blank_state(shape).names_of(Kind.EXACT):
            if name in old.keys() ^ new.keys() and (old | new)[name].ndim:
                raise ValueError(
                    f"this setting would add or drop {name} for parameter {path!r}. "
                    "Drop that parameter's state first"
                )
        for name in sorted(old.keys() & fields.keys() - {*new, *ADD_ON_ARRAYS}):
            if partial:
                raise ValueError(f"the state is sharded, so its {name} cannot be switched off")
            waiting[trees.child_path(path, name)] = decoded(fields, name, shape)
        for name in new.keys() - old.keys():
            moment = waiting.pop(trees.child_path(path, name), None)
            if moment is not None and moment.shape == new[name].shape:
                fields[name] = moment
    store.rebuild(settings, states)
    _keep(store, waiting)


def forget(store: StateStore, paths: Container[str]) -> None:
    """Drop the waiting moments of parameters that get another state."""
    if waiting := _waiting(store):
        _keep(store, {key: a for key, a in waiting.items() if key.rpartition(".")[0] not in paths})


def _waiting(store: StateStore) -> dict[str, Any]:
    return trees.flatten(store.state.get("own", {}).get(SWITCHED_OFF, {}))


def _keep(store: StateStore, waiting: dict[str, Any]) -> None:
    own = {key: value for key, value in store.state.get("own", {}).items() if key != SWITCHED_OFF}
    store.keep_own(own | ({SWITCHED_OFF: waiting} if waiting else {}))
