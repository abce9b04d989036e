"""The dict that holds all arrays of an optimizer, and the layout that says what its arrays are.

A user's `mx.compile(step, inputs=state, outputs=state)` holds on to that dict, so it is only ever
changed in place. Every other change that its graph should see starts a new epoch.
"""

import itertools
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map

import refopt
from mlx_backend.contract.fields import RESIDUAL, Fields
from mlx_backend.contract.numbers import vectors_of
from mlx_backend.kernels import device
from mlx_backend.state.epochs import EPOCH, NO_TURN, Epochs
from mlx_backend.state.members import Member
from mlx_backend.state.outline import Outline
from mlx_backend.state.packing import Pack, ParameterInfo, StepGroup, packs_of
from refopt.trees import Tree

COUNTERS = ("step", "skipped_steps", "skipped_rows")
TOTALS = (*COUNTERS, "learning_rate", "grad_norm")


class ParameterState(NamedTuple):
    """One parameter's state, unpacked.

    Attributes:
        cohort: Equal for parameters that may share a pack, since they got their state together.
        steps: Its step count, or None for the one that the store has for its path.
    """

    info: ParameterInfo
    cohort: Any
    steps: int | None
    fields: Fields


class StateStore:
    """Owns the state. Beside the counters and the rate, that holds:

    - `packs[name]`: the fields of a pack;
    - `counts[slot]`: the step count of a parameter, with a spare 0 at the end, since safetensors
      takes no empty array;
    - `numbers`: the vectors of `mlx_backend.contract.numbers`;
    - `layout`: the members of the packs, as compressed JSON;
    - `epoch`, and after `plan_step` also `no_turn`: see `mlx_backend.state.epochs`;
    - `edited[path]`: what a user has put in place of a parameter's state, until it is packed;
    - `own`, if there are any: the entries that a user has added under keys of their own.

    Attributes:
        members: Where each parameter's state is.
        complex_paths: The parameters that step as pairs of reals.
        holders: For each further path of a shared parameter, the path that has its state.
        generation: Differs for every layout.
        has_rows: Whether any parameter has had a RowGradient.
        is_new: Whether no parameter has had state yet, and no count has been set.
        may_lag: Whether a parameter may have taken fewer steps than the optimizer.
        counts_agree: Whether the parameters of each step group are known to have equal counts.
    """

    def __init__(self, settings: refopt.Optimizer) -> None:
        self.state: dict[str, Any] = {name: mx.array(0, mx.uint64) for name in COUNTERS}
        self.state["learning_rate"] = mx.array(settings.rule.learning_rate)
        self.state["grad_norm"] = mx.array(0.0)
        self.state["numbers"] = vectors_of(settings)
        self.state["edited"] = {}
        self.outline = Outline()
        self.complex_paths: frozenset[str] = frozenset()
        self.holders: dict[str, str] = {}
        self.names: dict[Pack, str] = {}
        self.epochs = Epochs()
        self.counts_agree, self.may_lag = True, False
        self.rebuild(settings, [])
        self.is_new = True

    def unpacked(self, with_steps: bool = False) -> list[ParameterState]:
        """Every parameter's state, as views. Reading the step counts waits for the device."""
        steps: Any = self.state["counts"].tolist() if with_steps else defaultdict(lambda: None)
        return [
            ParameterState(info, cohort, steps[self.slots[info.path]], fields)
            for cohort, (rule, _, packs) in enumerate(self.step_groups)
            for pack in packs
            for info, fields in zip(pack.members, pack.split_fields(rule, self[pack]), strict=True)
        ]

    def __getitem__(self, pack: Pack) -> Fields:
        return self.state["packs"][self.names[pack]]

    def rebuild(
        self, settings: refopt.Optimizer, states: Iterable[ParameterState], reuse: bool = False
    ) -> None:
        """Lay these states out. With `reuse`, a pack that exists already keeps its arrays."""
        by_path = {state.info.path: state for state in states}
        together, rules = defaultdict(list), {}
        for path, (info, cohort, _, _) in sorted(by_path.items()):
            key = info.group, path if settings.goes_by_path else ""
            if key not in rules:
                rules[key] = settings.rule_for(path, info.group)[0]
            together[rules[key], info.group, cohort, info.partial].append(info)
        existing = {pack.members: self[pack] for pack in self.names} if reuse else {}
        buffers, step_groups, arrays = _buffers(), [], {}
        names: dict[Pack, str] = {}
        members: dict[str, Member] = {}
        cohorts: dict[Any, Iterator[int]] = defaultdict(itertools.count)
        for (rule, group, _, partial), infos in together.items():
            number = next(cohorts[rule, group, partial])
            packs = packs_of(infos, rule, settings.clipping, buffers)
            step_groups.append(StepGroup(rule, group, packs))
            for pack in packs:
                own = [by_path[info.path] for info in pack.members]
                kept = existing.get(pack.members) if own[0].steps is None else None
                name = names[pack] = f"p{len(names)}"
                for position, info in enumerate(pack.members):
                    members[info.path] = Member(rule, pack, position, number)
                arrays[name] = pack.join(rule, [s.fields for s in own]) if kept is None else kept
        parameters = {info.path: info for pack in names for info in pack.members}
        counts = self._counts([by_path[path] for path in parameters])
        self.settings, self.step_groups, self.names = settings, step_groups, names
        self.parameters, self.members, self.buffers = parameters, members, buffers
        self.is_new = False
        self.has_rows = any(info.sparse for info in parameters.values())
        self.may_lag = self.may_lag or any(state.steps for state in by_path.values())
        self.slots = {path: slot for slot, path in enumerate(parameters)}
        self.state.update(counts=counts, packs=arrays, edited={})
        layout = [[[pack.members] for pack in packs] for _, _, packs in step_groups]
        self.layout_text = zlib.compress(json.dumps(layout).encode(), 1)
        self.state["layout"] = mx.array(np.frombuffer(self.layout_text, np.uint8))
        self._outline_parameters()
        self.force_retrace()
        self.generation = object()
        if all(state.steps is not None for state in by_path.values()):
            counted = ({by_path[info.path].steps for info in own} for own in together.values())
            self.counts_agree = all(len(steps) == 1 for steps in counted)

    def _outline_parameters(self) -> None:
        edited = self.state["edited"]
        for path in (*self.parameters, *filter(edited.get, edited)):
            self.outline.add_path(path)

    def _counts(self, states: list[ParameterState]) -> mx.array:
        given = mx.array(np.array([state.steps or 0 for state in states] + [0], np.uint64))
        if all(state.steps is not None for state in states):
            return given
        slots = [self.slots[state.info.path] if state.steps is None else -1 for state in states]
        return given + self.state["counts"][mx.array([*slots, -1])]

    def force_retrace(self) -> None:
        """Make every compiled step that reads this state trace again."""
        self.state.update({EPOCH: self.epochs.new()} | self.without_plan())

    def without_plan(self) -> dict[str, mx.array]:
        """The entries that take back any word that no periodic work is due."""
        return {NO_TURN: mx.zeros(0, mx.bool_)} if NO_TURN in self.state else {}

    def trace_for(self, paths: frozenset[str]) -> None:
        """Make a compiled step use a trace that was made for just these trainable parameters."""
        self.state[EPOCH] = self.epochs.for_trainable(paths)

    def let_counts_part(self) -> None:
        """Take note that only some parameters of a step group are about to step."""
        if self.counts_agree and device.current().is_cpu:
            self.force_retrace()  # there, a graph that was traced so far reads one count for all
        self.counts_agree = False

    def keep_own(self, own: dict[Any, Any]) -> None:
        """Replace the user's own entries."""
        if array_paths(own) != array_paths(self.state.pop("own", {})):
            self.force_retrace()  # a compiled step knows its arrays only by their order
        if own:
            self.state["own"] = dict(own)

    def let_lag(self) -> None:
        """Take note that some parameter may sit out a step."""
        if not self.may_lag:
            self.force_retrace()  # a trace that has read the state may have left the counts out
        self.may_lag = True

    def snapshot(self) -> Callable[[], None]:
        """A call that undoes every change of layout or state from now on."""
        attributes = dict(vars(self))
        inner = {name: self.state[name] for name in ("numbers", "packs", "edited")}
        handed_out = {name: self.state[name] for name in (*TOTALS, "own") if name in self.state}
        state = self.state | tree_map(lambda leaf: leaf, inner) | own_handles(handed_out)

        def undo() -> None:
            # Routes that were made meanwhile may run again, so what they have noted still holds.
            may_lag, counts_agree = self.may_lag, self.counts_agree
            has_traced = self.state[EPOCH].size != state[EPOCH].size
            vars(self).update(attributes)
            self.may_lag |= may_lag
            self.counts_agree &= counts_agree
            self.state.pop("own", None)
            self.state.update(state)
            self._outline_parameters()
            if has_traced:  # or the trace that changed the layout would run again, without Python
                self.force_retrace()

        return undo

    def share(self, holders: dict[str, str]) -> None:
        """Hold one state for each shared parameter, given the holder for each of its paths.

        Of several states the last is kept, since `nn.value_and_grad` gave it all the gradients.
        """
        further = {path: holder for path, holder in holders.items() if path != holder}
        if further != self.holders:
            self.holders, self.generation = further, object()
        if further.keys().isdisjoint(self.members):
            return
        states = {state.info.path: state for state in self.unpacked()}
        last = {to: (path, states.pop(path)) for path, to in holders.items() if path in states}
        self.slots = self.slots | {to: self.slots[path] for to, (path, _) in last.items()}
        for to, (_, state) in last.items():
            info = state.info._replace(path=to)
            states[to] = state._replace(info=info._replace(group=group_of(self.settings, info)))
        self.rebuild(self.settings, states.values())

    def suits_device(self) -> bool:
        """Whether the packs were made for a device with the limits of the present one."""
        return self.buffers == _buffers()

    def ensure_state(self, wanted: list[ParameterInfo]) -> None:
        """Give state to those of these parameters that have none, or none that fits."""
        changed = [info for info in wanted if self.parameters.get(info.path) != info]
        if not changed and self.suits_device():
            return
        states = {state.info.path: state for state in self.unpacked()}
        for info in changed:
            old = states.get(info.path)
            if old is None or old.info.shape != info.shape:
                states[info.path] = ParameterState(info, None, 0, {})
                self.may_lag = self.may_lag or not self.is_new
                continue
            if old.info.dtype != info.dtype:
                old.fields.pop(RESIDUAL, None)
            states[info.path] = old._replace(info=info)
        self.rebuild(self.settings, states.values(), reuse=True)


def array_paths(tree: Tree) -> list[str]:
    """The paths of a tree's arrays, in the order in which a compiled function takes them."""
    return [path for path, leaf in dict(tree_flatten(tree)).items() if isinstance(leaf, mx.array)]


def own_handles(tree: Tree) -> Tree:
    """A copy that shares the arrays' memory, and that no edit in place of the original reaches."""
    return tree_map(lambda a: a.astype(a.dtype) if isinstance(a, mx.array) else a, tree)


def group_of(
    settings: refopt.Optimizer, info: ParameterInfo, x: mx.array | None = None
) -> int | None:
    """The group of a parameter. Without its value, a predicate sees its shape and dtype."""
    stand_in = mx.zeros(info.shape, getattr(mx, info.dtype)) if x is None else x
    return settings.group_of(info.path, stand_in)


def _buffers() -> int | None:
    launcher = device.current().launcher
    return launcher.buffers if launcher else None
