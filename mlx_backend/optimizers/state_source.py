"""What `optimizer.state` shows, and what a change to it does.

The root has the counters, a branch for each key of the parameters, and the user's own entries.
"""

import functools
import itertools
import sys
import traceback
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from mlx_backend.engine.stepper import Stepper
from mlx_backend.kernels import device
from mlx_backend.kernels.workarounds import has_value
from mlx_backend.optimizers.hyperparameters import Hyperparameters
from mlx_backend.optimizers.state_view import PACKED, Source, StateArray
from mlx_backend.state import editing, tree_edits
from mlx_backend.state.entries import EXTRAS, MOMENT_NAMES, Entries
from mlx_backend.state.packed_form import adopt_packed
from mlx_backend.state.store import COUNTERS, TOTALS
from mlx_backend.state.switching import SWITCHED_OFF
from mlx_backend.state.tree_edits import BRANCHES, Change, as_array, may_be_state
from mlx_backend.state.undo import UndoneOnError
from refopt import RecordError
from refopt.trees import child_path

ESCAPE = "parameter:"  # in front of a parameter's key if the root has another use for that
# In these MLX's defaults differ from ours, but a run that is under way does not show it.
ONLY_AT_THE_START = ("shared_step", "damp_first_step")


class StateSource(Source):
    """The state of a `RuleOptimizer`.

    Args:
        chosen: The names of the settings that were passed to the optimizer.
    """

    def __init__(self, hyperparameters: Hyperparameters, stepper: Stepper, chosen: Iterable[str]):
        super().__init__()
        self._hyperparameters, self._stepper, self._store = hyperparameters, stepper, stepper.store
        self.chosen, self._has_warned = set(chosen), False
        self._since, self._unlisted = self._store.state["step"], set[str]()
        self._tokens: dict[str, dict[Any, object]] = {}

    @property
    def packed(self) -> dict[str, Any]:
        return self._store.state

    @property
    def _own(self) -> dict[Any, Any]:
        return self._store.state.get("own", {})

    def is_list(self, path: str) -> bool:
        return self._store.outline.is_list(path) and not editing.has_state(self._store, path)

    def paths_below(self, path: str) -> Iterable[str]:
        return self._store.outline.below(path)

    def child(self, path: str, key: Any) -> str:
        return child_path(path, key if path else str(key).removeprefix(ESCAPE))

    def _shown_key(self, path: str, key: Any) -> Any:
        return f"{ESCAPE}{key}" if not path and (key in TOTALS or key in self._own) else key

    def contents(self, path: str) -> dict[Any, Any]:
        children = self._store.outline.children.get(path, {})
        if self.is_list(path):
            children = {i: child_path(path, i) for i in range(max(children, default=-1) + 1)}
        branches = {self._shown_key(path, key): self.branch(p) for key, p in children.items()}
        arrays = {key: self._tracked(path, key, a) for key, a in self._arrays(path).items()}
        return arrays | branches | ({} if path else self._own)

    def value(self, path: str, key: Any) -> Any:
        if not path and key in self._own:
            return self._own[key]
        if self._is_branch(path, key):
            return self.branch(self.child(path, key))
        path = self._store.holders.get(path, path)
        return self._tracked(path, key, self._arrays(path)[key])

    def _is_branch(self, path: str, key: Any) -> bool:
        is_known = self.child(path, key) in self._store.outline.children and key != ""
        return is_known and self._shown_key(path, key) == key

    def _arrays(self, path: str) -> Entries:
        self._notice_steps()
        with device.entered(self._stepper.place):
            return ({} if path else self._totals()) | editing.read(self._store, path)

    def _totals(self) -> Entries:
        store, state = self._store, self._store.state
        measures = store.settings.clipping.measures
        # MLX's count is unsigned, and by that a state of its own is told from one of ours.
        totals = {"step": state["step"].astype(mx.int64), "learning_rate": state["learning_rate"]}
        in_use = {"skipped_steps": measures, "grad_norm": measures, "skipped_rows": store.has_rows}
        for name, is_in_use in in_use.items():
            if is_in_use or (has_value(state[name]) and state[name]):
                totals[name] = state[name]
        unlisted = () if store.members else self._unlisted
        return {name: array for name, array in totals.items() if name not in unlisted}

    def _notice_steps(self) -> None:
        """As in MLX, an array that was read before the latest step is no longer the state's."""
        if self._since is not self._store.state["step"]:
            self._since, self._tokens, self._unlisted = self._store.state["step"], {}, set()

    def _tracked(self, path: str, key: Any, array: mx.array) -> StateArray:
        token = self._tokens.setdefault(path, {}).setdefault(key, object())
        on_edit = functools.partial(_pass_edit_on, weakref.ref(self), path, key, token)
        return StateArray.of(array, on_edit)

    def edit_in_place(self, path: str, key: Any, token: object, array: mx.array) -> None:
        """Write an array back, unless another one has taken its place since it was read."""
        self._notice_steps()
        if self._tokens.get(path, {}).get(key) is token:
            self.write(path, {key: array}, [])
            self._tokens.setdefault(path, {})[key] = token

    def assign(self, state: Any) -> None:
        root, packed = self._held.get(""), self._store.state
        is_an_argument = has_value(packed["layout"]) and not has_value(state)
        before = tree_map(lambda leaf: leaf, packed) if is_an_argument else None
        super().assign(state)
        if root is not None and before:  # so that it can be passed to that function again
            root.give_to_mlx(before)

    def replace(self, given: dict[Any, Any]) -> None:
        keys = [self._shown_key("", key) for key in self._store.outline.children[""]]
        keys += [*TOTALS, *self._own, *editing.read(self._store, "")]
        self.write("", given, [key for key in keys if key not in given])

    def write(self, path: str, given: dict[Any, Any], removed: list[Any]) -> None:
        self._notice_steps()
        undos = [self._stepper.snapshot()] if not path and len(given) + len(removed) > 1 else []
        with device.entered(self._stepper.place), UndoneOnError(*undos):
            if path:
                self._write_branch(self._store.holders.get(path, path), given, removed, None)
            elif packed := _packed_form(given):
                adopt_packed(self._store, packed)
                self._tokens = {}
            else:
                self._write_root(given, removed)
        self._since = self._store.state["step"]

    def _write_root(self, given: dict[Any, Any], removed: list[Any]) -> None:
        state = self._store.state
        # Without a rate, the present one stays.
        zeros = {k: 0 for k in TOTALS if k in removed and k != "learning_rate"}
        totals = {k: _total(k, v, state[k]) for k, v in (zeros | given).items() if k in TOTALS}
        own = {key: value for key, value in given.items() if self._is_own(key, value)}
        rest = {key: v for key, v in given.items() if key not in totals and key not in own}
        gone = [key for key in removed if key not in TOTALS and key not in self._own]
        self._write_branch("", rest, gone, totals.get("step"))
        state.update(totals)
        kept = {k: v for k, v in self._own.items() if k not in removed and k not in rest}
        self._store.keep_own(kept | own)
        self._tokens[""] = {k: t for k, t in self._tokens.get("", {}).items() if k not in totals}
        self._unlisted = (self._unlisted | set(removed)) - given.keys()
        if rest and "step" in given and as_array("step", given["step"]).dtype == mx.uint64:
            self._warn_of_dialect()

    def _is_own(self, key: Any, value: Any) -> bool:
        if key in TOTALS or self._is_branch("", key):
            return False
        if isinstance(value, BRANCHES):
            return key == SWITCHED_OFF or not may_be_state(value)
        return not (hasattr(value, "shape") and key in MOMENT_NAMES | EXTRAS)

    def _write_branch(
        self, path: str, given: dict[Any, Any], removed: list[Any], step: mx.array | None
    ) -> None:
        change = Change(path, {}, {})
        for key, value in (dict.fromkeys(removed) | given).items():
            if isinstance(value, BRANCHES) or (value is None and self._is_branch(path, key)):
                change.trees[self.child(path, key)] = value
            elif value is not None or not self.is_list(path):
                change.arrays[key] = value
        edits = tree_edits.edits_in(self._store, change)
        self._hyperparameters.make_room_for_velocities(edits)
        tree_edits.apply(self._store, self._stepper.sharding, change, edits, step)
        for edited in edits.keys() - {path}:
            self._tokens.pop(edited, None)
        for key in change.arrays:
            self._tokens.get(path, {}).pop(key, None)

    def _warn_of_dialect(self) -> None:
        rule, step = self._store.settings.rule, self._store.state["step"]
        differences = [
            f"{name}={getattr(rule, name)} here and {theirs} there"
            for name, theirs in rule.DIALECTS.get("mlx", {}).items()
            if getattr(rule, name) != theirs and name not in (*self.chosen, *ONLY_AT_THE_START)
        ]
        if differences and not self._has_warned and has_value(step) and step:
            warnings.warn(
                "this state is from mlx.optimizers, whose defaults differ: "
                f"{'; '.join(differences)}. That can change the steps by up to ten times. "
                "To go on as MLX would, use "
                f'{type(rule).__name__}.like("mlx", ...)',
                stacklevel=_depth_of_caller(),
            )
            self._has_warned = True


def _depth_of_caller() -> int:
    caller = sys._getframe(1)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(caller))
    return 1 + len(list(itertools.takewhile(lambda name: name.startswith("mlx_backend."), modules)))


def _pass_edit_on(source: Any, path: str, key: Any, token: object, array: mx.array) -> None:
    if live := source():
        live.edit_in_place(path, key, token, array)


def _packed_form(given: dict[Any, Any]) -> dict[str, Any] | None:
    forms = (form for form in (given, given.get(PACKED)) if type(form) is dict)
    return next((form for form in forms if hasattr(form.get("layout"), "shape")), None)


def _total(name: str, value: Any, present: mx.array) -> mx.array:
    array = as_array(name, value)
    must_be_checked = name in COUNTERS or not isinstance(value, mx.array)  # or else it would wait
    if array.size != 1 or (must_be_checked and has_value(array) and array < 0):
        raise RecordError(f"{name!r} must be one number that is not negative, got {value!r:.60}")
    return array.astype(present.dtype).reshape(())
