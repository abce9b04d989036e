"""Reads and replaces the state of one member of a pack, without unpacking the others."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import refopt
from mlx_backend.contract.fields import Fields, field_layout
from mlx_backend.state.packing import Pack, ParameterInfo


class Member(NamedTuple):
    """Where a parameter's state is.

    Attributes:
        cohort: Numbers the step groups that have this rule and group. Usually there is only 0.
    """

    rule: refopt.Rule[Any]
    pack: Pack
    position: int
    cohort: int

    @property
    def info(self) -> ParameterInfo:
        """The parameter."""
        return self.pack.members[self.position]

    def read(self, of_pack: Fields) -> Fields:
        """The member's fields, as views."""
        if len(self.pack.members) == 1:
            return dict(of_pack)
        layout = field_layout(self.rule, self.info.shape, self.info.dtype)
        return {
            name: array.flatten()[self._span(name)].reshape(layout[name][0])
            for name, array in of_pack.items()
        }

    def written(self, of_pack: Fields, own: Fields) -> Fields:
        """The pack's fields, with some of the member's replaced."""
        if len(self.pack.members) == 1:
            return of_pack | own
        new = dict(of_pack)
        for name, array in own.items():
            flat = of_pack[name].flatten()  # a handle of its own, which the assignment rebinds
            flat[self._span(name)] = array.flatten()
            new[name] = flat.reshape(of_pack[name].shape)
        return new

    def _span(self, name: str) -> slice:
        return slice(*_starts(self.rule, self.pack, name)[self.position : self.position + 2])


@functools.lru_cache(maxsize=256)
def _starts(rule: refopt.Rule[Any], pack: Pack, name: str) -> list[int]:
    shapes = (field_layout(rule, info.shape, info.dtype)[name][0] for info in pack.members)
    return [0, *itertools.accumulate(map(math.prod, shapes))]
