"""Parameters whose state is spread over the ranks of `mx.distributed`.

With `shard_state`, the model is whole on every rank and the optimizer cuts it up: by rows where
the rule allows that, and otherwise by giving a tensor to one rank. Under `fully_shard` the model
arrives cut by rows. Either way a checkpoint holds whole tensors, so any number of ranks loads it.
"""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.nn.layers.distributed import FullyShardedModule

import refopt
from mlx_backend.contract.fields import RESIDUAL, TOP, copied_fields, decoded, stored_fields
from mlx_backend.contract.reach import works_by_row
from mlx_backend.kernels.dtypes import to_numpy
from mlx_backend.kernels.workarounds import try_eval
from mlx_backend.state.convert import saved_states
from mlx_backend.state.packing import ParameterInfo
from mlx_backend.state.store import ParameterState, StateStore
from refopt import trees
from refopt.arrays import Array, Shape, zeros
from refopt.trees import Tree


class Sharding:
    """Who holds what. In one process, nothing is shared out and every method changes nothing.

    Attributes:
        wholes: The parameters that are shared out, uncut, by their paths in the model.
        owners: The rank of each of those that is not cut by rows.
        wrapped: For each parameter under `fully_shard`, its path without the wrapper.
    """

    def __init__(self, shard_state: bool, group: Any) -> None:
        self.group: Any = group
        self._only_named = group is not None and not shard_state
        if shard_state and group is None:
            self.group = mx.distributed.init()
        self.shards_state = shard_state and self.group.size() > 1
        self.wholes: dict[str, ParameterInfo] = {}
        self.owners: dict[str, int] = {}
        self.wrapped: dict[str, str] = {}
        self.unwrapped: dict[str, str] = {}

    @property
    def spans_ranks(self) -> bool:
        """Whether all ranks must take part in a save."""
        return self.shards_state or bool(self.wrapped)

    def snapshot(self) -> Callable[[], None]:
        """A call that forgets what is shared out from now on."""
        shares = {"wholes": dict(self.wholes), "owners": dict(self.owners)}
        return lambda: vars(self).update(shares)

    def describe(self) -> mx.array:
        """Who holds what, as JSON in an array, which goes with a rank's flattened state."""
        plan = [self._position(), list(self.wholes.values()), self.owners]
        return mx.array(np.frombuffer(json.dumps(plan).encode(), np.uint8))

    def adopt(self, description: mx.array) -> None:
        """Share the parameters out as `describe` said, if this is the rank that it was said on."""
        try:
            position, wholes, owners = json.loads(np.asarray(description).tobytes())
        except ValueError:
            raise refopt.RecordError("the state's entry for its sharding is damaged") from None
        if position != self._position():
            theirs, ours = (
                "rank {} of {} with shard_state={}".format(*p) for p in (position, self._position())
            )
            raise refopt.RecordError(
                f"this is the state of {theirs}, not of {ours}. `save` writes one file for all"
            )
        self.wholes = {m[0]: ParameterInfo(m[0], tuple(m[1]), *m[2:]) for m in wholes}
        self.owners = owners
        self.group = self.group or mx.distributed.init()

    def _position(self) -> list[Any]:
        group = self.group or mx.distributed.init()
        return [group.rank(), group.size(), self.shards_state]

    def refuse_idle_ranks(self) -> None:
        """Raise if ranks were named, and the model has shown that nothing is shared among them."""
        if self._only_named and not self.wrapped:
            raise ValueError(
                "distributed_group needs shard_state=True or a model under fully_shard. "
                "To average gradients, use mlx.nn.average_gradients"
            )

    def inspect(self, model: Tree) -> None:
        """Find the parts of a model that are under `fully_shard`."""
        if not isinstance(model, nn.Module):
            return
        prefixes = [p for p, m in model.named_modules() if isinstance(m, FullyShardedModule)]
        if not prefixes:
            return
        if self.shards_state:
            raise ValueError("fully_shard has sharded the state already: leave shard_state off")
        self.group = self.group or mx.distributed.init()
        for path in trees.flatten(model.parameters()):
            plain = path
            for prefix in sorted(prefixes, key=len, reverse=True):
                if path.startswith(inner := trees.child_path(prefix, "module.")):
                    plain = trees.child_path(prefix, plain.removeprefix(inner))
            if plain != path:
                self.wrapped[path], self.unwrapped[plain] = plain, path

    def own_members(
        self, settings: refopt.Optimizer, members: list[ParameterInfo]
    ) -> list[ParameterInfo]:
        """What this rank steps of these parameters of the model."""
        shared = [m for m in members if self.shards_state or m.path in self.wrapped]
        if any(member.sparse for member in shared):
            raise ValueError("a parameter whose state is sharded takes no RowGradient")
        if shared:
            self.register(settings, [m._replace(shape=self.as_whole(*m[:2])[1]) for m in shared])
        parts = (self._own_member(m.path) if m.path in self.wholes else m for m in members)
        return [member for member in parts if member]

    def _own_member(self, path: str) -> ParameterInfo | None:
        part = self.own_part(path, zeros(self.wholes[path].shape))
        return None if part is None else self.wholes[path]._replace(shape=part.shape, partial=True)

    def register(self, settings: refopt.Optimizer, wholes: list[ParameterInfo]) -> None:
        """Share these parameters out. Every rank comes to the same result."""
        loads = [0] * self.group.size()
        for path, owner in self.owners.items():
            loads[owner] += math.prod(self.wholes[path].shape)
        for member in sorted(wholes, key=lambda member: (-math.prod(member.shape), member.path)):
            rule = settings.rule_for(member.path, member.group)[0]
            by_row = works_by_row(rule, member.shape) and not settings.clipping.max_tensor_norm
            if member.path in self.wrapped and not by_row:
                raise ValueError(
                    f"parameter {member.path!r}: fully_shard cuts it up, but this "
                    f"{type(rule).__name__} needs it whole. Use shard_state=True instead"
                )
            if member.path not in self.wholes and not (by_row and member.shape[0] >= len(loads)):
                owner = self.owners[member.path] = loads.index(min(loads))
                loads[owner] += math.prod(member.shape)
            self.wholes[member.path] = member

    def own_part(self, path: str, array: Any) -> Any:
        """This rank's part of a whole parameter, gradient or moment, or None."""
        rank, ranks = self.group.rank(), self.group.size()
        if path in self.owners:
            return array if self.owners[path] == rank else None
        if not array.ndim:  # a number of the parameter as a whole, which each rank keeps
            return array
        return array[len(array) * rank // ranks : len(array) * (rank + 1) // ranks]

    def gather(self, wanted: list[tuple[str, Shape, mx.Dtype]], parts: list[Any]) -> list[mx.array]:
        """Whole arrays from each rank's `own_part`, with one message per dtype."""
        by_dtype, wholes = defaultdict(list), {}
        for i, (_, _, dtype) in enumerate(wanted):
            by_dtype[str(dtype)].append(i)
        for numbers in by_dtype.values():
            sizes = list(zip(*(self._sizes(*wanted[i][:2]) for i in numbers), strict=True))
            padding = max(map(sum, sizes)) - sum(sizes[self.group.rank()]) + 1
            own = [parts[i].reshape(-1) for i in numbers if parts[i] is not None]
            message = mx.concatenate([*own, mx.zeros(padding, wanted[numbers[0]][2])])
            messages = mx.distributed.all_gather(message[None], group=self.group)
            pieces = [
                mx.split(messages[rank], list(itertools.accumulate(row)))
                for rank, row in enumerate(sizes)
            ]
            for position, i in enumerate(numbers):
                wholes[i] = mx.concatenate([p[position] for p in pieces]).reshape(wanted[i][1])
        return [wholes[i] for i in range(len(wanted))]

    def _sizes(self, path: str, shape: Shape) -> list[int]:
        ranks = self.group.size()
        if path in self.owners:
            return [math.prod(shape) * (rank == self.owners[path]) for rank in range(ranks)]
        ends = [shape[0] * rank // ranks for rank in range(ranks + 1)]
        return [(stop - start) * math.prod(shape[1:]) for start, stop in itertools.pairwise(ends)]

    def as_whole(self, path: str, shape: Shape) -> tuple[str, Shape]:
        """The path and shape that a parameter of the model has in a checkpoint."""
        if path not in self.wrapped:
            return path, shape
        return self.wrapped[path], (shape[0] * self.group.size(), *shape[1:])

    def local_path(self, path: str) -> str:
        """The path in the model for a path in a checkpoint."""
        return self.unwrapped.get(path, path)

    def whole_shapes(self, store: StateStore) -> dict[str, Shape]:
        """What a checkpoint would say of the shapes of the parameters that have state."""
        members = store.parameters | self.wholes
        return {self.wrapped.get(path, path): member.shape for path, member in members.items()}

    def own_part_of_parameter(self, path: str, array: Array) -> Array:
        """What the model on this rank holds of a saved parameter."""
        return self.own_part(path, array) if path in self.wrapped else array

    def gather_parameters(self, leaves: dict[str, mx.array]) -> dict[str, mx.array]:
        """The model's arrays as a checkpoint holds them."""
        return {
            self.wrapped.get(path, path): mx.distributed.all_gather(x, group=self.group)
            if path in self.wrapped
            else x
            for path, x in leaves.items()
        }

    def gather_states(self, store: StateStore) -> list[ParameterState]:
        """`saved_states` for whole parameters. Int8 comes as floats, since blocks span ranks."""
        # A parameter whose state was dropped keeps its ranks, and starts afresh.
        missing = (self._own_member(path) for path in self.wholes if path not in store.members)
        if wanted := [member for member in missing if member]:
            store.ensure_state(wanted)
        states = [state for state in saved_states(store) if state.info.path not in self.wholes]
        if not self.wholes:
            return states
        own = {state.info.path: state for state in store.unpacked(with_steps=True)}
        for path, whole in sorted(self.wholes.items()):
            rule, state = store.settings.rule_for(path, whole.group)[0], own.get(path)
            blank = stored_fields(replace(rule, state_dtype=None), whole.shape, whole.dtype, {})
            parts = [
                state
                and (
                    state.fields[k] if k == RESIDUAL else decoded(state.fields, k, state.info.shape)
                )
                for k in blank
            ]
            named: Any = zip(blank, parts, strict=True)
            own_numbers = {k: a for k, a in named if path not in self.owners and not a.ndim}
            cut = {k: part for k, part in zip(blank, parts, strict=True) if k not in own_numbers}
            wholes = self.gather(
                [(path, blank[k].shape, blank[k].dtype) for k in cut], [*cut.values()]
            )
            arrays = dict(zip(cut, wholes, strict=True)) | own_numbers
            count = mx.array([state.steps if state else 0], mx.uint64)
            counts = mx.distributed.all_gather(count, group=self.group)
            mx.eval(arrays, counts)
            member = whole._replace(path=self.wrapped.get(path, path))
            steps: Any = counts[self.owners.get(path, 0)].item()
            fields: Any = {name: to_numpy(array) for name, array in arrays.items()}
            states.append(ParameterState(member, None, steps, fields))
        return states

    def gather_keys(self, key: mx.array) -> Array:
        """The random key of each rank that shares this run."""
        keys = key[None]
        if self.spans_ranks:
            keys = mx.distributed.all_gather(keys, group=self.group)
        return to_numpy(keys)

    def own_key(self, keys: Array) -> Array | None:
        """This rank's key, unless they are those of another number of ranks."""
        rank, ranks = (self.group.rank(), self.group.size()) if self.spans_ranks else (0, 1)
        return keys[rank] if len(keys) == ranks else None

    def share_anew(self, settings: refopt.Optimizer, wholes: list[ParameterInfo]) -> None:
        """Forget what was shared out, and share out these parameters of a checkpoint."""
        self.wholes, self.owners = {}, {}
        if self.spans_ranks:
            local = [whole._replace(path=self.local_path(whole.path)) for whole in wholes]
            self.register(
                settings, [m for m in local if self.shards_state or m.path in self.wrapped]
            )

    def scatter_states(
        self, settings: refopt.Optimizer, states: list[ParameterState]
    ) -> list[ParameterState]:
        """This rank's part of the state of whole parameters, which has Fields or SavedFields."""
        self.share_anew(settings, [state.info for state in states])
        own = []
        for state in states:
            path = self.local_path(state.info.path)
            if path not in self.wholes:
                own.append(state)
            elif part := self._own_member(path):
                rule = settings.rule_for(path, part.group)[0]
                own.append(state._replace(info=part, fields=self._own_fields(rule, part, state)))
        return own

    def _own_fields(
        self, rule: refopt.Rule[Any], part: ParameterInfo, whole: ParameterState
    ) -> Any:
        fields: dict[str, Any] = whole.fields
        if any(isinstance(array, np.ndarray) for array in fields.values()):
            if not any(name.endswith(TOP) for name in fields):
                return {name: self.own_part(part.path, array) for name, array in fields.items()}
            fields = copied_fields(fields)
        fields = stored_fields(
            replace(rule, state_dtype=None), whole.info.shape, part.dtype, fields
        )
        # A copy, or the view would keep the whole in memory.
        fields = {name: self.own_part(part.path, array) * 1 for name, array in fields.items()}
        try_eval(fields := stored_fields(rule, part.shape, part.dtype, fields))
        return fields

    def on_first_rank(self, action: Callable[[], None]) -> None:
        """Act once for all ranks that share state. All of them wait, and learn of a failure."""
        if not self.spans_ranks:
            action()
            return
        done = 0
        try:
            if self.group.rank() == 0:
                action()
            done = 1
        finally:
            everywhere = mx.distributed.all_sum(mx.array([done]), group=self.group).item()
        if everywhere != self.group.size():
            raise OSError("rank 0 could not write the checkpoint")
