"""Text for a state, in which a large array shows its dtype and shape but not its values."""

import math
from typing import Any

MOST_SHOWN = 8  # elements of one array


def summary(value: Any) -> str:
    """Like `repr`, on one line, for arrays of any library and for dicts and lists of them."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {summary(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(summary, value)) + "]"
    if not hasattr(value, "shape") or not hasattr(value, "dtype"):
        return repr(value)
    if math.prod(value.shape) <= MOST_SHOWN:
        return " ".join(repr(value).split())
    return f"<{str(value.dtype).rpartition('.')[2]} array of shape {tuple(value.shape)}>"
