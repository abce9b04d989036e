"""What the states of all rules share."""

import dataclasses
import functools
import typing
from dataclasses import dataclass, field
from typing import Any

from refopt.arrays import Array, FirstMoment, SecondMoment
from refopt.records.items import Recordable
from refopt.validation import Count


@dataclass(frozen=True, eq=False)
class State(Recordable):
    """What a rule remembers about one parameter. A moment that is not in use is None.

    Attributes:
        step: How many steps this parameter has taken.
        residual: The bits that rounding a 16-bit parameter took off (see `refopt.storage`).
    """

    step: Count = 0
    residual: Array | None = field(default=None, kw_only=True)

    @classmethod
    @functools.cache
    def moment_orders(cls) -> dict[str, int]:
        """For the name of each moment, whether it is a first (1) or a second (2) moment."""
        return {
            field.name: order
            for field in dataclasses.fields(cls)
            for order, mark in ((1, FirstMoment), (2, SecondMoment))
            if mark in (field.type, *typing.get_args(field.type))
        }

    def moments(self) -> dict[str, Any]:
        """The moments in use, by name."""
        values = {name: getattr(self, name) for name in self.moment_orders()}
        return {name: value for name, value in values.items() if value is not None}
