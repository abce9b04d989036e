"""States whose keys are whole paths, such as "layer.weight.m", as `mx.load` gives them."""

from typing import Any

from mlx_backend.state.accumulated import ACCUMULATED
from mlx_backend.state.entries import EXTRAS
from mlx_backend.state.loss_scale import LOSS_SCALING
from mlx_backend.state.switching import SWITCHED_OFF
from mlx_backend.state.tree_values import TREE_VALUES

# These keys of the root are the optimizer's, but are held as the user's own entries are.
HELD_AS_OWN = (SWITCHED_OFF, TREE_VALUES, ACCUMULATED, LOSS_SCALING)


def flat_place(key: Any, value: Any, moments: frozenset[str]) -> tuple[str, str] | None:
    """The branch and the name that such a key stands for, or None for any other entry."""
    path, _, name = str(key).rpartition(".")
    if not path or not hasattr(value, "shape"):
        return None
    if (top := path.partition(".")[0]) in HELD_AS_OWN:
        return top, key.partition(".")[2]
    return (path, name) if name in moments | EXTRAS else None


def regrouped(state: dict[Any, Any], moments: frozenset[str]) -> dict[Any, Any]:
    """The state with one dict for each branch that such keys name."""
    grouped = {key: value for key, value in state.items() if not flat_place(key, value, moments)}
    for key, value in state.items():
        if place := flat_place(key, value, moments):
            grouped[place[0]] = {**grouped.get(place[0], {}), place[1]: value}
    return grouped
