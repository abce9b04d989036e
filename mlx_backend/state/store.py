"""The optimizer's `state` dict, and the layout that says what its arrays are.

A user's `mx.compile(step, inputs=state, outputs=state)` holds on to that dict, so it is only ever
changed in place. It keeps its compiled graph for as long as the shapes of the arrays stay the
same, so every change that the graph should see gives `state["layout"]` a length it never had.
"""

import copy
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.kernels import device
from mlx_backend.state.fields import RESIDUAL, Fields
from mlx_backend.state.numbers import vectors_of
from mlx_backend.state.packing import Pack, ParameterInfo, StepGroup, packs_of
from refopt.trees import naming

COUNTERS = ("step", "skipped_steps", "skipped_rows")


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
    - `numbers`: the vectors of `mlx_backend.state.numbers`;
    - `layout`: the members of the packs, as compressed JSON.

    Attributes:
        generation: Differs for every layout.
        counts_agree: Whether the parameters of each step group are known to have equal counts.
    """

    def __init__(self, settings: refopt.Optimizer) -> None:
        self.state: dict[str, Any] = {name: mx.array(0, mx.uint64) for name in COUNTERS}
        self.state["learning_rate"] = mx.array(settings.rule.learning_rate)
        self.state["grad_norm"] = mx.array(0.0)
        self.state["numbers"] = vectors_of(settings)
        self.names: dict[Pack, str] = {}
        self._lengths: set[int] = set()
        self.counts_agree = True
        self.rebuild(settings, [])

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
            key = info.group, path if settings.manifolds else ""
            if key not in rules:
                rules[key] = settings.rule_for(path, info.group)[0]
            together[rules[key], info.group, cohort, info.partial].append(info)
        existing = {pack.members: self[pack] for pack in self.names} if reuse else {}
        buffers, step_groups, arrays = _buffers(), [], {}
        names: dict[Pack, str] = {}
        for (rule, group, *_), infos in together.items():
            packs = packs_of(infos, rule, settings.clipping, buffers)
            step_groups.append(StepGroup(rule, group, packs))
            for pack in packs:
                own = [by_path[info.path] for info in pack.members]
                kept = existing.get(pack.members) if own[0].steps is None else None
                name = names[pack] = f"p{len(names)}"
                arrays[name] = pack.join(rule, [s.fields for s in own]) if kept is None else kept
        parameters = {info.path: info for pack in names for info in pack.members}
        counts = self._counts([by_path[path] for path in parameters])
        self.settings, self.step_groups, self.names = settings, step_groups, names
        self.parameters, self.buffers = parameters, buffers
        self.slots = {path: slot for slot, path in enumerate(parameters)}
        self.state.update(counts=counts, packs=arrays)
        self.force_retrace()
        self.generation = len(self._lengths)
        if all(state.steps is not None for state in by_path.values()):
            counted = ({by_path[info.path].steps for info in own} for own in together.values())
            self.counts_agree = all(len(steps) == 1 for steps in counted)

    def _counts(self, states: list[ParameterState]) -> mx.array:
        given = mx.array(np.array([state.steps or 0 for state in states] + [0], np.uint64))
        if all(state.steps is not None for state in states):
            return given
        slots = [self.slots[state.info.path] if state.steps is None else -1 for state in states]
        return given + self.state["counts"][mx.array([*slots, -1])]

    def force_retrace(self) -> None:
        """Make every compiled step that reads this state trace again."""
        layout = [[[pack.members] for pack in packs] for _, _, packs in self.step_groups]
        text = zlib.compress(json.dumps(layout).encode(), 1)
        length = len(text)
        while length in self._lengths:
            length += 1
        self._lengths.add(length)
        self.state["layout"] = mx.array(np.frombuffer(text.ljust(length), np.uint8))

    def let_counts_part(self) -> None:
        """Take note that only some parameters of a step group are about to step."""
        if self.counts_agree and device.current().is_cpu:
            self.force_retrace()  # there, a graph that was traced so far reads one count for all
        self.counts_agree = False

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Undo any change of layout or state if the block raises."""
        attributes = dict(vars(self))
        state = self.state | {
            "numbers": copy.copy(self.state["numbers"]),
            "packs": {name: dict(fields) for name, fields in self.state["packs"].items()},
        }
        try:
            yield
        except BaseException:
            counts_have_parted = self.counts_agree < attributes["counts_agree"]
            vars(self).update(attributes)
            self.state.update(state)
            if counts_have_parted:
                self.let_counts_part()  # the step that parts them is ready to run again
            raise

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
                continue
            if old.info.dtype != info.dtype:
                old.fields.pop(RESIDUAL, None)
            states[info.path] = old._replace(info=info)
        self.rebuild(self.settings, states.values(), reuse=True)


def _buffers() -> int | None:
    launcher = device.current().launcher
    return launcher.buffers if launcher else None


def read_states(
    state: dict[str, Any],
    settings: refopt.Optimizer,
    group_of: Callable[[ParameterInfo], int | None],
) -> list[ParameterState]:
    """The parameters' states in a `state` that has been through, say, safetensors, if they fit."""
    states: list[ParameterState] = []
    try:
        layout, counts = _read_layout(state["layout"]), state.get("counts", [])
        if not isinstance(counts, mx.array):  # format version 1 has one count for each cohort
            counts = mx.array([counts[cohort] for cohort, pack in layout for _ in pack.members])
        steps: Any = counts.tolist()
        for number, (cohort, pack) in enumerate(layout):
            infos = [info._replace(group=group_of(info)) for info in pack.members]
            # Flattening a tree drops its empty dicts.
            arrays = state.get("packs", {}).get(f"p{number}", {})
            each = {}
            for position, info in enumerate(infos):
                rule = settings.rule_for(info.path, info.group)[0]
                if rule not in each:
                    with naming(info.path):
                        each[rule] = pack.split_fields(rule, arrays)
                states.append(
                    ParameterState(info, cohort, steps[len(states)], each[rule][position])
                )
    except (LookupError, TypeError, ValueError, zlib.error) as error:
        raise refopt.RecordError(f"the state does not fit this optimizer: {error}") from None
    return states


def _read_layout(text: mx.array) -> list[tuple[int, Pack]]:
    """Each pack, after the number of its cohort."""
    cohorts = json.loads(zlib.decompressobj().decompress(np.asarray(text).tobytes()))
    return [
        (cohort, Pack(tuple(ParameterInfo(m[0], tuple(m[1]), *m[2:]) for m in members)))
        for cohort, packs in enumerate(cohorts)
        for (members,) in packs
    ]
