"""Where each gradient of a tree goes. That is worked out once for each structure of the tree."""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_backend.contract.numbers import tree_value_names, vector_number, with_appended
from mlx_backend.contract.reach import reach_of
from mlx_backend.contract.switches import Switches
from mlx_backend.kernels.dtypes import blank
from mlx_backend.state.packing import Pack
from mlx_backend.state.store import StateStore
from mlx_backend.state.tree_values import summing_rules
from refopt import LearnedCurvature
from refopt.arrays import Shape


@dataclass(eq=False)
class Stop:
    """A pack of which some member has a gradient.

    Attributes:
        number: The pack's place among all packs.
        vector: Which of the route's `vectors` applies.
        group_slot: The first slot of the counts that is its step group's.
        first_slot: The first that is its own.
        positions: Where its members are among the leaves, or among the stand-ins after those.
        tags: For each member the slot of its step count, or −1 if it has no gradient.
        gradient_dtype: One that holds all of the members' gradients.
        has_rows: Whether its gradient is a RowGradient.
        shared: Compiled functions and constants that all routes over this layout share.
        periodic: The members that have a gradient, if the rule has periodic work.
        bound: Those of the shared ones that this stop has picked.
    """

    pack: Pack
    number: int
    name: str
    switches: Switches
    vector: int
    group_slot: int
    first_slot: int
    shared: dict[Any, Any]
    positions: list[int] = field(default_factory=list)
    tags: list[int] = field(default_factory=list)
    gradient_dtype: Any = None
    mixes_dtypes: bool = False
    has_rows: bool = False
    periodic: list[str] = field(default_factory=list)
    bound: dict[Any, Any] = field(default_factory=dict)

    def pick(self, leaves: list[Any]) -> list[Any]:
        """The members' entries in a list that ends with the stand-ins."""
        return [leaves[position] for position in self.positions]

    def gradients(self, gs: list[Any]) -> list[mx.array]:
        """The members' gradients, in one dtype."""
        own = self.pick(gs)
        return [g.astype(self.gradient_dtype) for g in own] if self.mixes_dtypes else own


class Route:
    """The packs that gradients at these paths reach. The store has state for all of them.

    A member without a gradient gets zeros in place of its parameter and gradient, so that its pack
    runs the same kernel or graph whichever members take part.

    Attributes:
        stepping: For each slot of the counts, whether its parameter has a gradient.
        sharing: For each slot, whether it takes the optimizer's count; or None if none does.
    """

    def __init__(
        self, store: StateStore, paths: list[str], gs: list[Any], shared: dict[Any, Any]
    ) -> None:
        self.paths, self._shared = paths, shared
        self.row_positions = [i for i, g in enumerate(gs) if isinstance(g, tuple)]
        self.stops: list[Stop] = []
        self._longer_vectors: list[tuple[int, Any]] = []
        self.sums_over_tree = bool(summing_rules(store.settings))
        self.stand_in_xs: list[mx.array] = []
        self.stand_in_gs: list[mx.array] = []
        position = {path: i for i, path in enumerate(paths)}
        stepping, sharing = np.zeros((2, len(store.slots) + 1), bool)
        stepping[[store.slots[path] for path in paths]] = True
        number = first = 0
        for rule, group, packs in store.step_groups:
            switches, vector = Switches.of(rule, store.settings.clipping), vector_number(group)
            learned = getattr(rule, "manifold", None)
            if isinstance(learned, LearnedCurvature) or tree_value_names(type(rule)):
                self._longer_vectors.append((vector, getattr(learned, "name", type(rule))))
                vector = len(store.settings.groups) + len(self._longer_vectors)
            group_slot = first
            for pack in packs:
                found = [position.get(member.path) for member in pack.members]
                if pack.size and found.count(None) < len(found):
                    name, slots = store.names[pack], (group_slot, first)
                    stop = Stop(pack, number, name, switches, vector, *slots, shared)
                    self.stops.append(self._filled(stop, found, gs))
                sharing[first : first + len(found)] = rule.shared_step
                number, first = number + 1, first + len(found)
            if 0 < stepping[group_slot:first].sum() < first - group_slot:
                store.let_counts_part()
        if len(paths) < len(store.slots):
            store.let_lag()
        self.stepping = mx.array(stepping)
        self.sharing = mx.array(sharing) if sharing.any() else None

    def vectors(self, numbers: list[mx.array], appended: dict[Any, mx.array]) -> list[mx.array]:
        """The groups' vectors of numbers, and then those to which something is `appended`.

        That is a learned curvature by its name, or the TreeValues of a rule by its class.
        """
        return numbers + [
            with_appended(numbers[vector], appended.get(key, mx.array(mx.nan)))
            for vector, key in self._longer_vectors
        ]

    def _filled(self, stop: Stop, found: list[int | None], gs: list[Any]) -> Stop:
        dtypes = {gs[position].dtype for position in found if position is not None}
        stop.has_rows, stop.mixes_dtypes = None in dtypes, len(dtypes) > 1
        wide = mx.float64 if mx.float64 in dtypes else mx.float32
        stop.gradient_dtype = wide if stop.mixes_dtypes else dtypes.pop()
        for slot, (position, member) in enumerate(zip(found, stop.pack.members, strict=True)):
            stop.tags.append(-1 if position is None else stop.first_slot + slot)
            if position is None:
                position = len(self.paths) + len(self.stand_in_xs)
                self.stand_in_xs.append(self._zeros(member.shape, getattr(mx, member.dtype)))
                self.stand_in_gs.append(self._zeros(member.shape, stop.gradient_dtype))
            stop.positions.append(position)
        if reach_of(stop.switches.example, stop.pack.shapes[0]).turns:
            stop.periodic = [self.paths[position] for position in found if position is not None]
        return stop

    def _zeros(self, shape: Shape, dtype: mx.Dtype) -> mx.array:
        if (shape, dtype) not in self._shared:
            self._shared[shape, dtype] = blank(shape, dtype)
        return self._shared[shape, dtype]
