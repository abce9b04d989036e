"""Averages the gradients of micro-batches in float32.

It keeps the mean and not the sum, so that nothing has to be divided or zeroed at a step.
"""

import functools
import operator
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from mlx_backend.engine.trees import Pairs, shaped_like
from mlx_backend.kernels.means import all_moved
from mlx_backend.kernels.workarounds import clean_up_when_thread_ends, has_value
from mlx_backend.state import accumulated
from mlx_backend.state.store import StateStore
from refopt import RowGradient, trees
from refopt.trees import BRANCHES, Tree, children, naming
from refopt.validation import NonNegative, conform


class Accumulator:
    """Adds to and takes the mean that is in a store."""

    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._checked: tuple[Tree, Any] = None, None
        self._latest_count: mx.array | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(Accumulator(self._store))

    def add(self, gradients: Tree, weight: float | mx.array) -> None:
        """Take in one micro-batch. If it does not fit, nothing changes."""
        clean_up_when_thread_ends()
        weight, entry = _as_weight(weight), accumulated.held(self._store)
        pairs = Pairs(gradients, entry and entry["gradients"])
        form = pairs.structure, pairs.signature()
        if not entry or self._checked[0] is not entry["gradients"] or self._checked[1] != form:
            entry, completed = self._made_room_for(gradients, entry)
            pairs = Pairs(completed, entry["gradients"])
            self._checked = entry["gradients"], (pairs.structure, pairs.signature())
        total = entry["weight"] + weight
        share = mx.where(weight == 0, 0, weight / total)
        means = all_moved(pairs.xs, pairs.gs, share, entry["weight"] != 0)
        self._latest_count = entry["count"] + 1
        totals = functools.partial(entry.update, weight=total, count=self._latest_count)
        actions: list[Any] = [pairs.assigning(means), totals]
        list(map(operator.call, actions))  # no Ctrl-C comes between

    def pop(self) -> Tree:
        """The mean. The next micro-batch begins a new one."""
        entry = accumulated.held(self._store)
        if not entry or accumulated.is_spent(entry):
            raise RuntimeError("nothing has been accumulated since the last pop_accumulated")
        tree, count = entry["gradients"], entry["count"]
        means = Pairs(tree, None).gs
        if count is not self._latest_count and not has_value(count):
            # A later call of this compiled function may find none, and cannot raise.
            means = [mx.where(count > 0, mean, 0) for mean in means]
        entry.update(accumulated.totals_of_none())
        return shaped_like(tree, iter(means))

    def fit_to(self, paths: frozenset[str]) -> None:
        """Between two steps, forget gradients that are not those of the trainable parameters."""
        entry = accumulated.held(self._store)
        is_other = entry and trees.flatten(entry["gradients"]).keys() != paths
        if is_other and accumulated.is_spent(entry):
            accumulated.hold(self._store, None)

    def _made_room_for(
        self, gradients: Tree, entry: dict[str, Any] | None
    ) -> tuple[dict[str, Any], Tree]:
        """The entry for these gradients, and those with zeros for any that only it has."""
        given = trees.flatten(gradients)
        for path, g in given.items():
            with naming(path):
                _check(g)
        if not given:
            raise ValueError("the tree has no gradients")
        means = trees.flatten(entry["gradients"]) if entry else {}
        wanted = {path: (g.shape, _dtype_of_mean(g)) for path, g in given.items()}
        if entry and wanted != {path: (a.shape, a.dtype) for path, a in means.items()}:
            if not has_value(entry["count"]):
                raise ValueError(
                    "inside mx.compile, every micro-batch must have gradients for the same "
                    "parameters. After freezing or unfreezing, call `init` between two steps"
                )
            if accumulated.is_spent(entry):
                entry, means = None, {}
            else:
                _check_same_form(wanted, means)
                gradients = _with_zeros(gradients, entry["gradients"])
        means = {path: mx.zeros(*form) for path, form in wanted.items()} | means
        tree = _as_lists(trees.with_leaves(gradients, means))
        entry = (entry or accumulated.totals_of_none()) | {"gradients": tree}
        accumulated.hold(self._store, entry)
        return entry, gradients


def _as_weight(weight: float | mx.array) -> mx.array:
    if not isinstance(weight, mx.array):
        return mx.array(conform("weight", weight, NonNegative))
    if weight.size != 1:
        raise TypeError(f"weight must be one number, got an array of shape {weight.shape}")
    # Reading it would wait for the device, so a negative one spoils the step in place of raising.
    return mx.where(weight < 0, mx.nan, weight.astype(mx.float32)).reshape(())


def _check(g: Any) -> None:
    if isinstance(g, RowGradient):
        raise TypeError("a RowGradient is summed in float32 anyway: join those with + instead")
    if not isinstance(g, mx.array):
        raise TypeError(f"the gradient must be an mx.array, got {type(g).__name__}")


def _dtype_of_mean(g: mx.array) -> mx.Dtype:
    return g.dtype if g.dtype in (mx.float64, mx.complex64) else mx.float32


def _check_same_form(wanted: dict[str, Any], means: dict[str, mx.array]) -> None:
    for path, mean in means.items():
        if (form := wanted.get(path)) and form != (mean.shape, mean.dtype):
            raise ValueError(
                f"parameter {path!r}: this gradient is {form[1]} of shape {form[0]}, but the "
                f"earlier micro-batches had {mean.dtype} of shape {mean.shape}"
            )


def _with_zeros(given: Tree, earlier: Tree) -> Tree:
    if not trees.flatten(given):
        return tree_map(mx.zeros_like, earlier)
    if not isinstance(given, BRANCHES) or not isinstance(earlier, BRANCHES):
        return given
    own = dict(children(given))
    own |= {key: _with_zeros(own.get(key), child) for key, child in children(earlier)}
    return own if isinstance(given, dict) else list(own.values())


def _as_lists(tree: Tree) -> Tree:
    """The means are replaced where they lie, which a tuple would not allow."""
    if isinstance(tree, dict):
        return {key: _as_lists(child) for key, child in tree.items()}
    return list(map(_as_lists, tree)) if isinstance(tree, BRANCHES) else tree
