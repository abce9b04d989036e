"""The state exactly as an optimizer of `mlx.optimizers` would hold it."""

from typing import Any

import mlx.core as mx

from mlx_backend.contract.fields import copied_fields
from mlx_backend.state import editing
from mlx_backend.state.entries import EXTRAS, READ_BY_MLX, entries_of
from mlx_backend.state.sharding import Sharding
from mlx_backend.state.store import StateStore, own_handles
from refopt import RecordError


def state_for_mlx(store: StateStore, sharding: Sharding) -> dict[str, Any]:
    """Moments come in their parameter's dtype, since MLX would give the parameter theirs."""
    editing.settle(store)
    by_path = {}
    for info, _, _, fields in sharding.gather_states(store):
        rule = store.settings.rule_for(info.path, info.group)[0]
        is_complex = info.path in store.complex_paths
        entries = entries_of(rule, info, copied_fields(fields, float64=True), is_complex)
        moments = {name: array for name, array in entries.items() if name not in EXTRAS}
        if not moments.keys() <= READ_BY_MLX:
            raise RecordError(f"mlx.optimizers has no place for all of {list(moments)}")
        dtype = mx.complex64 if is_complex else getattr(mx, info.dtype)
        by_path[sharding.local_path(info.path)] = {k: a.astype(dtype) for k, a in moments.items()}

    def nested(path: str) -> Any:
        below = {key: nested(p) for key, p in store.outline.children[path].items()}
        if store.outline.is_list(path) and path not in by_path:
            return [below.get(i, {}) for i in range(max(below, default=-1) + 1)]
        return by_path.get(store.holders.get(path, path), {}) | below

    for path in by_path:
        store.outline.add_path(path)
    totals, tree = {name: store.state[name] for name in ("step", "learning_rate")}, nested("")
    if taken := totals.keys() & tree.keys():
        raise RecordError(f"mlx.optimizers has no place for a parameter called {taken.pop()!r}")
    return own_handles(totals) | tree
