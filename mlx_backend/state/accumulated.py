"""The mean of the micro-batches since the last step. It is among the state's own entries.

The entry has `gradients`, `weight` and `count`. While the count is 0, the gradients mean nothing.
They stay only because a compiled step needs the same arrays in every call.
"""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_unflatten

from mlx_backend.kernels.workarounds import has_value
from mlx_backend.state.store import StateStore
from refopt import RecordError

ACCUMULATED = "accumulated"


def held(store: StateStore) -> dict[str, Any] | None:
    """The entry, if there is one."""
    entry = store.state.get("own", {}).get(ACCUMULATED)
    if not entry:
        return None
    if isinstance(entry, dict) and "gradients" not in entry:  # as `mx.load` gives it
        entry = tree_unflatten(entry)
        hold(store, entry)
    if not isinstance(entry, dict) or entry.keys() != {"gradients", "weight", "count"}:
        raise RecordError(f"state[{ACCUMULATED!r}] must hold gradients, weight and count")
    return entry


def hold(store: StateStore, entry: dict[str, Any] | None) -> None:
    """Replace the entry, or with None remove it."""
    others = {k: v for k, v in store.state.get("own", {}).items() if k != ACCUMULATED}
    store.keep_own(others | ({ACCUMULATED: entry} if entry else {}))


def is_spent(entry: Any) -> bool:
    """Whether this is such an entry, and is known to hold no micro-batch."""
    count = entry.get("count") if isinstance(entry, dict) else None
    return isinstance(count, mx.array) and has_value(count) and not count


def totals_of_none() -> dict[str, mx.array]:
    """The weight and the count before the first micro-batch."""
    return {"weight": mx.array(0.0), "count": mx.array(0)}
