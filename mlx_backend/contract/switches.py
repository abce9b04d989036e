"""Settings without their numbers, which are data and never reach a kernel's source."""

import copy
import enum
from dataclasses import dataclass, field
from typing import Any, Self

import refopt
from mlx_backend.contract.numbers import places
from mlx_backend.contract.update import update_of


class Hidden(enum.Enum):
    """Stands for a number whose value is data. It is true, and takes part in no arithmetic."""

    NUMBER = enum.auto()


@dataclass(frozen=True)
class Switches:
    """All that decides a step's arithmetic. Steps with equal switches share their kernels.

    Attributes:
        example: One of the rules that have these switches, to tell what state they keep.
    """

    rule: refopt.Rule[Any]
    clipping: refopt.Clipping
    example: refopt.Rule[Any] = field(compare=False)

    @classmethod
    def of(cls, rule: refopt.Rule[Any], clipping: refopt.Clipping) -> Self:
        """The switches of these settings."""
        numbers, switches = places(type(rule)), update_of(type(rule)).SWITCHES
        hidden: list[Any] = [copy.copy(rule), copy.copy(clipping)]
        for settings in (part.__dict__ for part in hidden):
            for name in numbers.keys() & settings.keys():
                is_off = settings[name] is None or (name in switches and not settings[name])
                settings[name] = None if is_off else Hidden.NUMBER
        return cls(hidden[0], hidden[1], rule)
