"""The parameters to evaluate, where those are not the ones that are being trained."""

from typing import Any

import mlx.core as mx

import refopt
from mlx_backend.contract import add_ons
from mlx_backend.contract.fields import RESIDUAL
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import vector_number, with_appended
from mlx_backend.contract.step import coefficients
from mlx_backend.contract.switches import Switches
from mlx_backend.contract.update import Coefficients, Update, update_of
from mlx_backend.engine import tree_phase
from mlx_backend.engine.adapter import is_complex
from mlx_backend.engine.ties import holders_in
from mlx_backend.kernels.dtypes import dtype_name
from mlx_backend.kernels.pairs_of_reals import as_complex, as_pairs
from mlx_backend.state import editing, tree_values
from mlx_backend.state.sharding import Sharding
from mlx_backend.state.store import StateStore
from refopt.trees import Tree, naming


def evaluation_leaves(
    store: StateStore, sharding: Sharding, model: Tree, leaves: dict[str, mx.array]
) -> dict[str, mx.array]:
    """The values to evaluate, for those of these parameters whose rule has any of its own."""
    editing.settle(store)
    known = store.parameters | (sharding.wholes if sharding.shards_state else {})
    if known and known.keys().isdisjoint(leaves):
        raise ValueError(f"none of these parameters is the optimizer's, as {min(known)!r} is")
    settings, xs = store.settings, {}
    for path, info in sorted(known.items()):
        if path in leaves and _evaluates_elsewhere(settings.rule_for(path, info.group)[0]):
            xs[path] = as_pairs(leaves[path]) if is_complex(leaves[path]) else leaves[path]
            if xs[path].shape != info.shape:
                with naming(path):
                    raise ValueError(f"it has shape {xs[path].shape}, but its state {info.shape}")
    appended = tree_phase.in_vectors(settings, tree_values.read(store))
    if sharding.shards_state:
        parts = {path: sharding.own_part(path, x) for path, x in xs.items()}
        own = [_evaluated(store, appended, path, part) for path, part in parts.items()]
        points = sharding.gather([(path, x.shape, x.dtype) for path, x in xs.items()], own)
    else:
        points = [_evaluated(store, appended, path, x) for path, x in xs.items()]
    found = {
        path: as_complex(point) if is_complex(leaves[path]) else point
        for path, point in zip(xs, points, strict=True)
    }
    shared = holders_in(settings, model, store.holders).items()  # after a load, none are known
    return found | {path: found[to] for path, to in shared if to in found and path in leaves}


def _evaluates_elsewhere(rule: refopt.Rule[Any]) -> bool:
    has_own_point = update_of(type(rule)).point_to_evaluate is not Update.point_to_evaluate
    return has_own_point or rule.ema is not None or bool(rule.lookahead)


def _evaluated(store: StateStore, appended: dict[Any, mx.array], path: str, x: Any) -> Any:
    if x is None or not x.size or path not in store.members:
        return x
    member, totals = store.members[path], store.state
    switches = Switches.of(member.rule, refopt.Clipping())
    fields = member.read(store[member.pack])
    if member.info.dtype != dtype_name(x.dtype):
        fields.pop(RESIDUAL, None)
    vector = totals["numbers"][vector_number(member.info.group)]
    if type(member.rule) in appended:
        vector = with_appended(vector, appended[type(member.rule)])
    t = mx.maximum(totals["counts"][store.slots[path]], 1)
    coef = Coefficients(**coefficients(switches, vector, totals["learning_rate"], t, None))
    state = Moments(x.shape, fields, t, None)
    return add_ons.evaluated(switches, coef, state.master(x), state).astype(x.dtype)
