"""What the states of all rules share."""

import functools
import typing
from dataclasses import dataclass, field
from typing import Any

from refopt.arrays import MARKS, Array, Kind, Weights
from refopt.records.items import Recordable
from refopt.validation import Count, field_types

ADD_ON_ARRAYS = ("ema", "slow_weights")
MOMENT_ORDERS = {Kind.FIRST_MOMENT: 1, Kind.SECOND_MOMENT: 2}


@dataclass(frozen=True, eq=False)
class State(Recordable):
    """What a rule remembers about one parameter. An array that is not in use is None.

    A subclass gives each of its fields one of the marks of `refopt.arrays`.

    Attributes:
        step: How many steps this parameter has taken.
        residual: The bits that rounding a 16-bit parameter took off (see `refopt.storage`).
        ema: The moving average of the parameter, with the setting `ema`.
        slow_weights: The point that the parameter is drawn back to, with `lookahead`.
    """

    step: Count = 0
    residual: Array | None = field(default=None, kw_only=True)
    ema: Weights | None = field(default=None, kw_only=True)
    slow_weights: Weights | None = field(default=None, kw_only=True)

    SHOWN_IF_SET = ADD_ON_ARRAYS

    @classmethod
    @functools.cache
    def kinds(cls) -> dict[str, Kind]:
        """What each array holds, by name."""
        owner: Any = cls
        kinds = {name: kind_marked(annotation) for name, annotation in field_types(owner).items()}
        if unmarked := [k for k, kind in kinds.items() if not kind and k not in vars(State())]:
            marks = ", ".join(MARKS)
            raise TypeError(f"{cls.__name__}: {unmarked[0]} must be annotated as one of {marks}")
        return {name: kind for name, kind in kinds.items() if kind}

    @classmethod
    def names_of(cls, kind: Kind) -> list[str]:
        """The names of the arrays of one kind."""
        return [name for name, own in cls.kinds().items() if own is kind]

    @classmethod
    @functools.cache
    def moment_orders(cls) -> dict[str, int]:
        """For the name of each moment, whether it is a first (1) or a second (2) moment."""
        return {k: MOMENT_ORDERS[kind] for k, kind in cls.kinds().items() if kind in MOMENT_ORDERS}

    def arrays(self) -> dict[str, Any]:
        """The arrays in use, by name. The residual counts as part of the parameter."""
        values = {name: getattr(self, name) for name in self.kinds()}
        return {name: value for name, value in values.items() if value is not None}

    def tree_values(self) -> dict[str, Any]:
        """The numbers that are the same for all parameters of the rule."""
        return {name: getattr(self, name) for name in self.names_of(Kind.TREE_VALUE)}


def kind_marked(annotation: Any) -> Kind | None:
    """The kind that an annotation such as `FirstMoment | None` stands for, if any."""
    arguments = typing.get_args(annotation)
    kinds = (
        argument if isinstance(argument, Kind) else kind_marked(argument) for argument in arguments
    )
    return next(filter(None, kinds), None)
