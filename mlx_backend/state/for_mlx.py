"""The state exactly as an optimizer of `mlx.optimizers` would hold it."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_unflatten

from mlx_backend.state import editing
from mlx_backend.state.entries import EXTRAS, READ_BY_MLX, entries_of
from mlx_backend.state.fields import copied_fields
from mlx_backend.state.sharding import Sharding
from mlx_backend.state.store import StateStore
from refopt import RecordError
from refopt.trees import child_path


def state_for_mlx(store: StateStore, sharding: Sharding) -> dict[str, Any]:
    """Moments come in their parameter's dtype, since MLX would give the parameter theirs."""
    editing.settle(store)
    flat = {name: mx.array(store.state[name]) for name in ("step", "learning_rate")}
    for info, _, _, fields in sharding.gather_states(store):
        rule = store.settings.rule_for(info.path, info.group)[0]
        is_complex = info.path in store.complex_paths
        entries = entries_of(rule, info, copied_fields(fields, float64=True), is_complex)
        moments = {name: array for name, array in entries.items() if name not in EXTRAS}
        if not moments.keys() <= READ_BY_MLX:
            raise RecordError(f"mlx.optimizers has no place for all of {list(moments)}")
        dtype = mx.complex64 if is_complex else getattr(mx, info.dtype)
        flat |= {child_path(info.path, name): a.astype(dtype) for name, a in moments.items()}
    return tree_unflatten(flat)
