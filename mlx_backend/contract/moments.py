"""A rule's view of its state in one step: float32 arrays, whatever they are stored in."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import mlx.core as mx

from mlx_backend.contract.fields import RESIDUAL, Fields, decoded, encoded
from mlx_backend.kernels import narrow
from mlx_backend.kernels.dtypes import widened
from mlx_backend.kernels.workarounds import kernel_input
from refopt.arrays import Shape


class Turns(NamedTuple):
    """The first step, and each step whose number leaves `remainder` if divided by `period`."""

    period: int
    remainder: int

    def include(self, t: Any) -> Any:
        """Whether step t is one of them. t may be an array of MLX or of NumPy."""
        period: Any = self.period
        if isinstance(t, mx.array):
            period = kernel_input(mx.array(period, mx.uint64))
        return (t == 1) | (t % period == self.remainder)


class Moments:
    """The state of one parameter. Reading an array gives what was last put there.

    Attributes:
        shape: That of the parameter. If a rule is elementwise, the arrays may have any other.
        step: The number of this step, counted from 1.
        index: Each element's row-major index in its parameter, for stochastic rounding.
        may_be_turn: False if it is known that no periodic work is due.
        turns: Those of all periodic work that the rule has named so far.
    """

    def __init__(
        self, shape: Shape, fields: Fields, step: mx.array, index: Any, may_be_turn: bool = True
    ) -> None:
        self.shape, self.step, self.index, self.may_be_turn = shape, step, index, may_be_turn
        self.old = fields
        self.written: Fields = {}
        self.turns: set[Turns] = set()

    def __getitem__(self, name: str) -> mx.array:
        return self.written[name] if name in self.written else decoded(self.old, name, self.shape)

    def put(self, name: str, value: mx.array) -> mx.array:
        """Replace an array, and return the value as it was given."""
        shape = self.old[name].shape
        if value.shape not in (shape, ()):
            raise ValueError(f"the state's {name} has shape {shape}, but was given {value.shape}")
        self.written[name] = mx.broadcast_to(value, shape)
        return value

    def every(self, period: int, work: Callable[[], Fields], remainder: int = 1) -> None:
        """Put the arrays that `work` returns, but only in the steps of `Turns`.

        In the other steps a graph leaves the work out, if it knows the step's number.
        """
        if type(period) is not int or period < 1:
            found = period if type(period) is int else type(period).__name__
            raise TypeError(f"a period is a setting of type int above 0, got {found}")
        turns = Turns(period, remainder % period)
        self.turns.add(turns)
        if self.may_be_turn:
            is_due = turns.include(self.step)
            for name, value in work().items():
                self.put(name, mx.where(is_due, value, self[name]))

    def fork(self) -> Self:
        """A state with the same arrays, in which another step can be tried."""
        other = copy.copy(self)
        other.written = dict(self.written)
        return other

    def master(self, x: mx.array) -> mx.array:
        """The parameter with all the bits that are known of it."""
        return narrow.join(x, self.old[RESIDUAL]) if RESIDUAL in self.old else widened(x)

    def stored(self, master: mx.array, dtype: mx.Dtype) -> tuple[mx.array, Fields]:
        """The parameter to hand back, from its new `master`, and the fields to keep."""
        new = dict(self.old)
        for name, value in self.written.items():
            kept = self.old[name].dtype
            if kept.size >= 4:
                new[name] = value.astype(kept)
            else:
                new |= encoded(name, value, self.shape, kept, self._random(name))
        if dtype.size > 2:
            return master.astype(dtype), new
        if RESIDUAL not in self.old:
            return narrow.round_stochastically(master, dtype, self._random("parameter")), new
        x, new[RESIDUAL] = narrow.split(master, dtype)
        return x, new

    def _random(self, name: str) -> mx.array:
        return narrow.random_bits(self.index, self.step, name)
