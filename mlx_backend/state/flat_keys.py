"""States whose keys are whole paths, such as "layer.weight.m", as `mx.load` gives them."""

from typing import Any

from mlx_backend.state.entries import EXTRAS, MOMENT_NAMES
from mlx_backend.state.switching import SWITCHED_OFF


def flat_place(key: Any, value: Any) -> tuple[str, str] | None:
    """The branch and the name that such a key stands for, or None for any other entry."""
    path, _, name = str(key).rpartition(".")
    if not path or not hasattr(value, "shape"):
        return None
    if path.partition(".")[0] == SWITCHED_OFF:
        return SWITCHED_OFF, key.partition(".")[2]
    return (path, name) if name in MOMENT_NAMES | EXTRAS else None


def regrouped(state: dict[Any, Any]) -> dict[Any, Any]:
    """The state with one dict for each branch that such keys name."""
    grouped = {key: value for key, value in state.items() if not flat_place(key, value)}
    for key, value in state.items():
        if place := flat_place(key, value):
            grouped[place[0]] = {**grouped.get(place[0], {}), place[1]: value}
    return grouped
