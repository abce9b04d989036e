"""Between a step's two phases: from sums over the whole tree to a rule's new shared numbers."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import mlx.core as mx

import refopt
from mlx_backend.contract.numbers import Numbers, tree_value_names, vector_number, with_appended
from mlx_backend.contract.reach import SAMPLE, reach_of
from mlx_backend.contract.switches import Switches
from mlx_backend.contract.update import update_of
from mlx_backend.engine.routes import Stop
from mlx_backend.kernels.sums import total
from mlx_backend.state.tree_values import summing_rules

Values = dict[str, mx.array]
STEPPING = "some pack steps"


def in_vectors(settings: refopt.Optimizer, values: Values) -> dict[Any, mx.array]:
    """For each class of rule, what follows the hyperparameters in its vector."""
    kinds = summing_rules(settings) if values else ()
    return {kind: mx.stack([values[name] for name in tree_value_names(kind)]) for kind in kinds}


def combined(
    settings: refopt.Optimizer,
    values: Values,
    vectors: list[mx.array],
    stops: list[Stop],
    measure: Callable[[Stop], Values],
    ranks: Any,
) -> Values:
    """The new numbers. `measure` gives a pack's terms, or sums of some of them."""
    new = dict(values)
    for kind, (rule, group) in summing_rules(settings).items():
        own = [stop for stop in stops if type(stop.switches.rule) is kind]
        if not own and ranks is None:
            continue
        shapes = {stop.pack.shapes[0] for stop in own} or {SAMPLE}
        names, *others = {tuple(sorted(reach_of(rule, shape).terms)) for shape in shapes}
        if others:
            raise ValueError(
                f"{kind.__name__} measures {names} for one shape and {others[0]} for another. "
                "Return every term for every parameter, with zeros where it has no share"
            )
        totals = _totals((*names, STEPPING), own, measure, ranks)
        has_stepped = totals.pop(STEPPING) > 0
        vector = with_appended(vectors[vector_number(group)], in_vectors(settings, values)[kind])
        hidden = Switches.of(rule, settings.clipping).rule
        for name, value in update_of(kind).combine(hidden, Numbers(kind, vector), totals).items():
            new[name] = mx.where(has_stepped, value, values[name]).astype(mx.float32).reshape(())
    return new


def _totals(
    names: tuple[str, ...], stops: list[Stop], measure: Callable[[Stop], Values], ranks: Any
) -> Values:
    parts: dict[tuple[str, bool], list[mx.array]] = defaultdict(lambda: [mx.zeros(1)])
    for stop in stops:
        partial = stop.pack.members[0].partial
        parts[STEPPING, partial] = [mx.ones(1)]
        for name, terms in measure(stop).items():
            parts[name, partial].append(terms.reshape(-1))

    def summed(partial: bool) -> mx.array:
        return mx.concatenate([total(mx.concatenate(parts[name, partial])) for name in names])

    sums = summed(False)
    if ranks is not None:
        sums = sums + mx.distributed.all_sum(summed(True).astype(mx.float32), group=ranks)
    return {
        name: own.reshape(()) for name, own in zip(names, mx.split(sums, len(names)), strict=True)
    }
