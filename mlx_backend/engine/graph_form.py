"""A step as MLX's own operations, on a whole pack at once. This works everywhere."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_backend.contract.fields import Fields
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.reach import can_be_given, reach_of
from mlx_backend.contract.step import along_first_axis, coefficients, measured, stepped
from mlx_backend.contract.switches import Switches
from mlx_backend.contract.update import Coefficients
from mlx_backend.engine.rows import Rows
from mlx_backend.kernels import narrow
from mlx_backend.kernels.dtypes import dtype_name
from mlx_backend.kernels.norms import norm
from mlx_backend.kernels.stacking import stacked
from mlx_backend.kernels.sums import total
from mlx_backend.kernels.workarounds import fusion_barrier, suppressing_lack_of_vmap
from mlx_backend.state.packing import (
    BY_COPYING,
    is_ragged,
    join_fields,
    joined,
    split,
    split_fields,
)
from refopt.arrays import Shape

Scalars = dict[str, mx.array]  # each is 0-d, or has a value for every slot of the counts
STEP, ACCEPTED = "step number", "is accepted"  # their keys beside the coefficients


def scalars_of(
    switches: Switches, vector: mx.array, learning_rate: mx.array, before: mx.array, grad_norm: Any
) -> Scalars:
    """The coefficients and the step numbers, given the count or counts `before` the step."""
    t = before + 1
    named = coefficients(switches, vector, learning_rate, t, grad_norm) | {STEP: t}
    return {name: fusion_barrier(value) for name, value in named.items()}


class GraphStep(NamedTuple):
    """The step of any pack of these shapes."""

    switches: Switches
    shapes: tuple[Shape, ...]
    may_be_turn: bool = True

    def takes(self, shape: Shape) -> bool:
        """Whether the rule may be given all members as one array of this shape."""
        if self.switches.rule.coupled_axes:
            return True
        own = reach_of(self.switches.example, self.shapes[0])
        return own.elementwise and not own.has_scalars and can_be_given(self.switches, shape)

    @property
    def is_flat(self) -> bool:
        """Whether the members differ in shape, and nothing needs to know where one of them ends."""
        rule = self.switches.rule
        plain = not (rule.coupled_axes or rule.narrow_state) and rule.rounding == "residual"
        # A pack that was made for a GPU's kernel can be too large to be worth copying.
        size = sum(map(math.prod, self.shapes))
        is_small = size <= BY_COPYING.pack
        whole = not self.switches.clipping.max_tensor_norm
        return plain and whole and is_small and is_ragged(self.shapes) and self.takes((size,))

    def slots(self, first: int) -> mx.array:
        """The slots that pick each member's scalars, or in a flat pack each element's."""
        slots = np.arange(first, first + len(self.shapes), dtype=np.int32)
        if self.is_flat:
            return mx.array(np.repeat(slots, list(map(math.prod, self.shapes))))
        return mx.array(slots if len(slots) > 1 else slots[0])

    def together(self, arrays: Sequence[mx.array]) -> mx.array:
        """The members' arrays as one, laid out as their state is."""
        ragged = is_ragged(self.shapes)
        return joined(arrays, ragged) if ragged or len(arrays) == 1 else stacked(arrays)

    def __call__(
        self, xs: list[mx.array], gs: list[mx.array], fields: Fields, scalars: Scalars, slots: Any
    ) -> tuple[list[mx.array], Fields]:
        """The members' new parameters, and the pack's new fields."""
        results = self._each(stepped, xs, gs, fields, scalars, slots)
        if len(results) == 1:
            return split(results[0][0], self.shapes), results[0][1]
        return [x for x, _ in results], join_fields(self.shapes, [own for _, own in results])

    def measure(
        self, xs: list[mx.array], gs: list[mx.array], fields: Fields, scalars: Scalars, slots: Any
    ) -> Fields:
        """Partial sums of the rule's terms."""
        each = [terms for _, terms in self._each(measured, xs, gs, fields, scalars, slots)]
        return {k: mx.concatenate([total(own[k].reshape(-1)) for own in each]) for k in each[0]}

    def _each(
        self,
        act: Callable[..., Any],
        xs: list[mx.array],
        gs: list[mx.array],
        fields: Fields,
        scalars: Scalars,
        slots: Any,
    ) -> list[tuple[mx.array, Fields]]:
        """The result for all members together if possible, and otherwise one for each."""
        step = functools.partial(_step, act, self.switches, self.may_be_turn)
        if self.is_flat or not is_ragged(self.shapes):
            x, g = self.together(xs), self.together(gs)
            shape = x.shape if self.is_flat else self.shapes[0]
            if len(xs) == 1 or self.takes(x.shape):
                return [
                    step(shape, x, g, fields, _picked(scalars, along_first_axis(slots, x.shape)))
                ]
            own = _picked(scalars, slots)
            axes = 0, 0, 0, {name: 0 if value.ndim else None for name, value in own.items()}
            with suppressing_lack_of_vmap():
                return [mx.vmap(functools.partial(step, shape), axes)(x, g, fields, own)]
        each = split_fields(self.switches.example, self.shapes, dtype_name(xs[0].dtype), fields)
        return [
            step(x.shape, x, g, own, _picked(scalars, slots[i]))
            for i, (x, g, own) in enumerate(zip(xs, gs, each, strict=True))
        ]


def step_rows(
    switches: Switches, table: mx.array, rows: Rows, fields: Fields, scalars: Scalars, slot: int
) -> tuple[mx.array, Fields]:
    """The new values of a table's rows and of their fields."""
    x, own = table[rows.indices], {name: array[rows.indices] for name, array in fields.items()}
    accepted = rows.usable & scalars.get(ACCEPTED, True)
    picked = _picked(scalars | {ACCEPTED: accepted}, slot)
    return _step(stepped, switches, True, x.shape, x, rows.values, own, picked, rows)


def _picked(scalars: Scalars, slots: Any) -> Scalars:
    return {name: value[slots] if value.ndim else value for name, value in scalars.items()}


def _step(
    act: Callable[..., Any],
    switches: Switches,
    may_be_turn: bool,
    shape: Shape,
    x: mx.array,
    g: mx.array,
    fields: Fields,
    scalars: Scalars,
    rows: Rows | None = None,
) -> tuple[mx.array, Fields]:
    own = dict(scalars)
    t, accepted = own.pop(STEP), own.pop(ACCEPTED, None)
    # The repeats of a row must round alike.
    index = narrow.indices(shape)[rows.rank] if rows else narrow.indices(shape)
    size = None
    if switches.clipping.max_tensor_norm:
        size = norm(rows.counted if rows else g, len(shape)).astype(mx.float32)
    state = Moments(shape, fields, t, index, may_be_turn)
    return act(switches, Coefficients(**own), state, x, g, size, accepted)
