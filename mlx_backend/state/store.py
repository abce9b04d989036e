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
from mlx_backend.state.fields import RESIDUAL, Fields, conformed
from mlx_backend.state.packing import Cohort, Member, Pack, packs_of

COUNTERS = ("step", "skipped_steps", "skipped_rows")


class Entry(NamedTuple):
    """One parameter's state, unpacked. Entries with equal `history` have equal counts."""

    member: Member
    history: Any
    steps: mx.array
    fields: Fields


class Ledger:
    """Owns the state. `counts[i]` belongs to cohort i, and `packs[name]` holds a pack's arrays."""

    def __init__(self, settings: refopt.Optimizer) -> None:
        self.state: dict[str, Any] = {name: mx.array(0, mx.uint64) for name in COUNTERS}
        self.state["learning_rate"] = mx.array(settings.rule.learning_rate)
        self.state["grad_norm"] = mx.array(0.0)
        self.state["packs"] = {}
        self.names: dict[Pack, str] = {}
        self._lengths: set[int] = set()
        self.rebuild(settings, [])

    def entries(self) -> list[Entry]:
        """Every parameter's state, as views."""
        return _unpack(self.state, [cohort.packs for cohort in self.cohorts])

    def rebuild(
        self, settings: refopt.Optimizer, entries: Iterable[Entry], reuse: bool = False
    ) -> None:
        """Lay these entries out. With `reuse`, a pack that exists already keeps its arrays."""
        together, rules = defaultdict(list), {}
        for entry in sorted(entries, key=lambda entry: entry.member.path):
            member = entry.member
            key = member.group, member.path if settings.manifolds else ""
            if key not in rules:
                rules[key] = settings.rule_for(member.path, member.group)
            together[rules[key], entry.history, member.partial].append(entry)
        mixable = settings.clipping.max_tensor_norm is None
        cohorts, counts, arrays = [], [], {}
        names: dict[Pack, str] = {}
        for ((rule, lr_scale), *_), alike in together.items():
            fields = {entry.member: entry.fields for entry in alike}
            cohorts.append(Cohort(rule, lr_scale, packs_of(list(fields), rule, mixable)))
            counts.append(alike[0].steps)
            for pack in cohorts[-1].packs:
                name = names[pack] = f"p{len(names)}"
                if reuse and pack in self.names:
                    arrays[name] = self.state["packs"][self.names[pack]]
                    continue
                own = [conformed(rule, m.shape, m.dtype, fields[m]) for m in pack.members]
                arrays[name] = {key: pack.join([f[key] for f in own]) for key in own[0]}
        self.settings, self.cohorts, self.names = settings, cohorts, names
        self.members = {m.path: m for cohort in cohorts for m in cohort.members}
        self.state.update(counts=counts, packs=arrays)
        self.invalidate()

    def invalidate(self) -> None:
        """Make every compiled step that reads this state trace again."""
        text = zlib.compress(json.dumps([cohort.packs for cohort in self.cohorts]).encode(), 1)
        length = len(text)
        while length in self._lengths:
            length += 1
        self._lengths.add(length)
        self.state["layout"] = mx.array(np.frombuffer(text.ljust(length), np.uint8))
        self.generation = len(self._lengths)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Undo any change of layout or state if the block raises."""
        attributes = dict(vars(self))
        state = {
            name: copy.copy(part) if name in ("counts", "packs") else part
            for name, part in self.state.items()
        }
        try:
            yield
        except BaseException:
            vars(self).update(attributes)
            self.state.update(state)
            raise

    def admit(self, stepping: list[Member]) -> None:
        """Arrange for these parameters, and no others, to step together. New ones get state."""
        wanted = {member.path: member for member in stepping}
        if all(self.members.get(path) == member for path, member in wanted.items()) and all(
            len({member.path in wanted for member in cohort.members}) == 1
            for cohort in self.cohorts
        ):
            return
        entries = {}
        for member, history, count, fields in self.entries():
            new = wanted.get(member.path, member)
            if new.shape != member.shape:
                continue
            if new.dtype != member.dtype:
                fields.pop(RESIDUAL, None)
            entries[member.path] = Entry(new, (history, member.path in wanted), count, fields)
        for path in wanted.keys() - entries.keys():
            entries[path] = Entry(wanted[path], None, mx.array(0, mx.uint64), {})
        self.rebuild(self.settings, entries.values(), reuse=True)


def read_entries(
    state: dict[str, Any], settings: refopt.Optimizer, group_of: Callable[[Member], int | None]
) -> list[Entry]:
    """The entries of a `state` that has been through, say, safetensors, if they fit."""
    try:
        entries = [
            entry._replace(member=entry.member._replace(group=group_of(entry.member)))
            for entry in _unpack(state, _read_layout(state["layout"]))
        ]
        for (path, shape, dtype, group, *_), _, _, fields in entries:
            blank = conformed(settings.rule_for(path, group)[0], shape, dtype, {})
            found, needed = ({k: a.shape for k, a in f.items()} for f in (fields, blank))
            if found != needed:
                raise ValueError(f"parameter {path!r} has {found}, but needs {needed}")
    except (LookupError, TypeError, ValueError, zlib.error) as error:
        raise refopt.RecordError(f"the state does not fit this optimizer: {error}") from None
    return entries


def _read_layout(text: mx.array) -> list[list[Pack]]:
    return [
        [Pack(tuple(Member(m[0], tuple(m[1]), *m[2:]) for m in members)) for (members,) in packs]
        for packs in json.loads(zlib.decompressobj().decompress(np.asarray(text).tobytes()))
    ]


def _unpack(state: dict[str, Any], layout: Iterable[Iterable[Pack]]) -> list[Entry]:
    entries = []
    numbered = ((cohort, pack) for cohort, packs in enumerate(layout) for pack in packs)
    for number, (cohort, pack) in enumerate(numbered):
        # Flattening a tree drops its empty dicts.
        arrays = state.get("packs", {}).get(f"p{number}", {})
        pieces = {name: pack.split(array) for name, array in arrays.items()}
        for i, member in enumerate(pack.members):
            fields = {name: views[i] for name, views in pieces.items()}
            entries.append(Entry(member, cohort, state["counts"][cohort], fields))
    return entries
