"""What `optimizer.state` shows, and what a change to it does.

The root has the counters, a branch for each key of the parameters, and the user's own entries.
"""

import functools
import weakref
from collections.abc import Iterable, MutableMapping
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from mlx_backend.engine.stepper import Stepper
from mlx_backend.kernels import device
from mlx_backend.kernels.workarounds import has_value
from mlx_backend.optimizers import state_records
from mlx_backend.optimizers.checkpoints import Part
from mlx_backend.optimizers.hyperparameters import Hyperparameters
from mlx_backend.optimizers.source import Source
from mlx_backend.optimizers.state_view import PACKED, StateArray
from mlx_backend.optimizers.takeover import warn_of_dialect
from mlx_backend.state import editing, tree_edits
from mlx_backend.state.entries import EXTRAS, Entries, moment_names
from mlx_backend.state.flat_keys import HELD_AS_OWN, flat_place, regrouped
from mlx_backend.state.packed_form import adopt_packed, as_packed
from mlx_backend.state.store import COUNTERS, TOTALS
from mlx_backend.state.tree_edits import Change, as_array, has_moments, may_be_state
from mlx_backend.state.undo import UndoneOnError
from refopt import RecordError
from refopt.trees import BRANCHES, child_path

ESCAPE = "parameter:"  # in front of a parameter's key if the root has another use for that
PLAN = "sharding"  # which rank holds what


class StateSource(Source):
    """The state of a `RuleOptimizer`.

    Args:
        chosen: The names of the settings that were passed to the optimizer.
    """

    def __init__(self, hyperparameters: Hyperparameters, stepper: Stepper, chosen: Iterable[str]):
        super().__init__()
        self._hyperparameters, self._stepper, self._store = hyperparameters, stepper, stepper.store
        self.chosen, self._has_warned = set(chosen), False
        self._since: Any = None
        self._named: tuple[Any, frozenset[str]] = None, frozenset()
        self._unlisted: set[Any] = set()
        self._shown: dict[str, MutableMapping[Any, StateArray]] = {}
        self._arguments: list[weakref.ref[Any]] = []

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_since": None, "_shown": {}, "_arguments": []}

    @property
    def packed(self) -> dict[str, Any]:
        return self._store.state

    @property
    def _own(self) -> dict[Any, Any]:
        return self._store.state.get("own", {})

    @property
    def _names(self) -> frozenset[str]:
        if self._named[0] is not self._store.settings:
            self._named = self._store.settings, moment_names(self._store.settings)
        return self._named[1]

    def is_list(self, path: str) -> bool:
        return self._store.outline.is_list(path) and not editing.has_state(self._store, path)

    def paths_below(self, path: str) -> Iterable[str]:
        return self._store.outline.below(path)

    def child(self, path: str, key: Any) -> str:
        return child_path(path, key if path else str(key).removeprefix(ESCAPE))

    def _shown_key(self, path: str, key: Any) -> Any:
        is_taken = not path and (key in (*TOTALS, PLAN) or key in self._own)
        return f"{ESCAPE}{key}" if is_taken else key

    def contents(self, path: str) -> dict[Any, Any]:
        children = self._store.outline.children.get(path, {})
        if self.is_list(path):
            children = {i: child_path(path, i) for i in range(self.length(path))}
        branches = {self._shown_key(path, key): self.branch(p) for key, p in children.items()}
        return self._arrays(path) | branches | ({} if path else self._own)

    def length(self, path: str) -> int:
        return max(self._store.outline.children.get(path, ()), default=-1) + 1

    def value(self, path: str, key: Any) -> Any:
        if not path and key in self._own:
            return self._own[key]
        if self._is_branch(path, key) or self.is_list(path):
            return self.branch(self.child(path, key))
        return self._arrays(self._store.holders.get(path, path))[key]

    def _is_branch(self, path: str, key: Any) -> bool:
        is_known = self.child(path, key) in self._store.outline.children and key != ""
        return is_known and self._shown_key(path, key) == key

    def _arrays(self, path: str) -> dict[Any, Any]:
        self._notice_steps()
        with device.entered(self._stepper.place):
            arrays = ({} if path else self._totals()) | editing.read(self._store, path)
            return {key: self._tracked(path, key, array) for key, array in arrays.items()}

    def _totals(self) -> Entries:
        store, state = self._store, self._store.state
        measures = store.settings.clipping.measures
        # MLX's count is unsigned, and by that a state of its own is told from one of ours.
        totals = {"step": state["step"].astype(mx.int64), "learning_rate": state["learning_rate"]}
        in_use = {"skipped_steps": measures, "grad_norm": measures, "skipped_rows": store.has_rows}
        for name, is_in_use in in_use.items():
            if is_in_use or (has_value(state[name]) and state[name]):
                totals[name] = state[name]
        if self._stepper.sharding.wholes:
            totals[PLAN] = self._stepper.sharding.describe()
        unlisted = () if store.members else self._unlisted
        return {name: array for name, array in totals.items() if name not in unlisted}

    def _notice_steps(self) -> None:
        """As in MLX, an array that was read before the latest step is no longer the state's."""
        if self._since is not self._store.state["step"]:
            self._since, self._shown, self._unlisted = self._store.state["step"], {}, set()

    def _tracked(self, path: str, key: Any, array: mx.array) -> StateArray:
        """Two reads give one array, or an edit of the second would undo that of the first."""
        if path not in self._shown:
            self._shown[path] = weakref.WeakValueDictionary()
        shown = self._shown[path].get(key)
        if shown is None or shown.origin is not self._origin(path, key):
            on_edit = functools.partial(_pass_edit_on, weakref.ref(self), path, key)
            shown = self._shown[path][key] = StateArray.of(array, on_edit)
            shown.origin = self._origin(path, key)
        return shown

    def _origin(self, path: str, key: Any) -> object:
        """It changes when the optimizer replaces an entry other than by a step."""
        return self._store.state[key] if not path and key in TOTALS else self._store.generation

    def edit_in_place(self, path: str, key: Any, array: StateArray) -> None:
        """Write an array back, unless another one has taken its place since it was read."""
        self._notice_steps()
        is_stale = not path and key in TOTALS and array.origin is not self._origin(path, key)
        if self._shown.get(path, {}).get(key) is array and not is_stale:
            self.write(path, {key: array}, [])
            self._shown[path][key], array.origin = array, self._origin(path, key)

    def recorded(self, path: str) -> Any:
        part = Part(self._hyperparameters, self._stepper)
        views = (
            state_records.parameter_state(part, path) if path else state_records.whole_state(part)
        )
        return views.copy()

    def adopt(self, path: str, recorded: Any) -> None:
        part = Part(self._hyperparameters, self._stepper)
        if path:
            state_records.adopt_parameter_state(part, path, recorded)
            self._shown.pop(self._store.holders.get(path, path), None)
        else:
            state_records.adopt_whole_state(part, recorded)

    def assign(self, state: Any) -> None:
        root, packed, is_traced = self._held.get(""), self._store.state, not has_value(state)
        is_an_argument = root is not None and is_traced and has_value(packed["layout"])
        before = tree_map(lambda leaf: leaf, packed) if is_an_argument else None
        super().assign(state)
        if root is not None and before:  # so that it can be passed to that function again
            root.give_to_mlx(before)
            self._arguments.append(weakref.ref(root))
        while self._arguments and not is_traced:  # a step that captured one needs the real arrays
            if (root := self._arguments.pop()()) is not None and not root.is_live:
                root.give_to_mlx(packed)
                root.set_aside(root.entries())

    def change(self, path: str, given: dict[Any, Any], removed: list[Any]) -> None:
        outline, node = self._store.outline, self._held.get(path)
        is_unused = path not in outline.seen and outline.children[""].get(path) == path
        is_empty = is_unused and not outline.children[path] and not self._arrays(path)
        if is_empty and given and isinstance(node, dict) and not may_be_state(given, self._names):
            # An empty dict was taken for a layer without parameters, but is the user's own.
            outline.remove(path)
            self._store.keep_own(self._own | {path: given})
            self._held.pop(path).set_aside(given)
        else:
            super().change(path, given, removed)

    def replace(self, given: dict[Any, Any]) -> None:
        keys = [self._shown_key("", key) for key in self._store.outline.children[""]]
        keys += [*TOTALS, *self._own, *editing.read(self._store, "")]
        self.write("", given, [key for key in keys if key not in given])

    def write(self, path: str, given: dict[Any, Any], removed: list[Any]) -> None:
        self._notice_steps()
        # A change of one key is checked before it is made, and a snapshot for each would be slow.
        is_one_key = len(given) + len(removed) <= 1
        undos = [] if path or is_one_key else [self._stepper.snapshot()]
        with device.entered(self._stepper.place), UndoneOnError(*undos):
            if path:
                holder = self._store.holders.get(path, path)
                if holder != path and not given and not removed:
                    raise RecordError(f"{path!r} is shared, and its state is held under {holder!r}")
                self._write_branch(holder, given, removed)
            elif packed := as_packed(given.get(PACKED, given)):
                adopt_packed(self._store, packed)
                self._shown = {}
            elif (
                is_one_key
                and given
                and (place := flat_place(*next(iter(given.items())), self._names))
            ):
                self._write_flat(*place, *given.values())
            else:
                self._write_root(regrouped(given, self._names), removed)
        self._since = self._store.state["step"]

    def _write_flat(self, path: str, name: str, value: Any) -> None:
        if path in HELD_AS_OWN:
            self._store.keep_own(self._own | {path: self._own.get(path, {}) | {name: value}})
        else:
            self._write_branch(path, {name: value}, [])

    def _write_root(self, given: dict[Any, Any], removed: list[Any]) -> None:
        state = self._store.state
        # Without a rate, the present one stays.
        zeros = {k: 0 for k in TOTALS if k in removed and k != "learning_rate"}
        totals = {k: _total(k, v, state[k]) for k, v in (zeros | given).items() if k in TOTALS}
        plan, given = given.get(PLAN), {key: v for key, v in given.items() if key != PLAN}
        has_branches = any(
            isinstance(v, BRANCHES) and v and may_be_state(v, self._names) for v in given.values()
        )
        if "step" in removed and has_branches and has_moments(given, self._names):
            raise RecordError('this state has moments but no "step", which says how old they are')
        is_one_array = editing.has_state(self._store, "") or ("step" in given and not has_branches)
        own = {key: v for key, v in given.items() if self._is_own(key, v, is_one_array)}
        rest = {key: v for key, v in given.items() if key not in totals and key not in own}
        gone = [key for key in removed if key not in (*TOTALS, PLAN) and key not in self._own]
        self._write_branch("", rest, gone, totals.get("step"), plan)
        state.update(totals)
        kept = {k: v for k, v in self._own.items() if k not in removed and k not in rest}
        self._store.keep_own(kept | own)
        self._unlisted = (self._unlisted | set(removed)) - given.keys()
        if rest and "step" in given and as_array("step", given["step"]).dtype == mx.uint64:
            self._warn_of_dialect()

    def _is_own(self, key: Any, value: Any, is_one_array: bool) -> bool:
        """The root has moments only if the parameters are one array, and no tree."""
        if key in TOTALS or self._is_branch("", key):
            return False
        if isinstance(value, BRANCHES):
            return key in HELD_AS_OWN or not may_be_state(value, self._names)
        return not (is_one_array and hasattr(value, "shape") and key in self._names | EXTRAS)

    def _write_branch(
        self,
        path: str,
        given: dict[Any, Any],
        removed: list[Any],
        step: Any = None,
        plan: Any = None,
    ) -> None:
        change = Change(path, {}, {})
        for key, value in (dict.fromkeys(removed) | given).items():
            if isinstance(value, BRANCHES) or (value is None and self._is_branch(path, key)):
                change.trees[self.child(path, key)] = value
            elif value is not None or not self.is_list(path):
                change.arrays[key] = value
        edits = tree_edits.edits_in(self._store, change)
        self._hyperparameters.make_room_for_velocities(edits)
        tree_edits.apply(self._store, self._stepper.sharding, change, edits, step, plan)
        for edited in edits.keys() - {path}:
            self._shown.pop(edited, None)
        for key in change.arrays:
            shown = self._shown.get(path, {})
            if shown.get(key) is not change.arrays[key]:
                shown.pop(key, None)

    def _warn_of_dialect(self) -> None:
        step = self._store.state["step"]
        if not self._has_warned and has_value(step) and step:
            self._has_warned = warn_of_dialect(self._store.settings, self.chosen)


def _pass_edit_on(source: Any, path: str, key: Any, array: StateArray) -> None:
    if live := source():
        live.edit_in_place(path, key, array)


def _total(name: str, value: Any, present: mx.array) -> mx.array:
    array = as_array(name, value)
    must_be_checked = name in COUNTERS or not isinstance(value, mx.array)  # or else it would wait
    if array.size != 1 or (must_be_checked and has_value(array) and array < 0):
        raise RecordError(f"{name!r} must be one number that is not negative, got {value!r:.60}")
    return array.astype(present.dtype).reshape(())
