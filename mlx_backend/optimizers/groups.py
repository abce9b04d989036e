"""Groups whose settings may name the backend's manifolds."""

from collections.abc import Sequence
from typing import Any

import refopt
from mlx_backend.manifolds import spec_of
from refopt.groups import Predicate


class Group(refopt.Group):
    """The parameters that `match` picks, and what is different for them. See `refopt.Group`."""

    def __init__(
        self,
        match: str | Sequence[str] | Predicate,
        rule: type | str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(match, rule, **{name: spec_of(value) for name, value in settings.items()})
