"""Tells whether a step may be the turn of a rule's periodic work, so that the others skip it.

A plain step reads the step counts. One that the user has compiled cannot, and so does the work
every time and discards it, unless `plan` has left word in the state. Like the epoch, that word is
the length of an array, which is what makes `mx.compile` choose among its traces.
"""

import mlx.core as mx
import numpy as np

from mlx_backend.contract.reach import reach_of
from mlx_backend.kernels.workarounds import has_value
from mlx_backend.state import editing
from mlx_backend.state.epochs import NO_TURN
from mlx_backend.state.store import StateStore


def may_be_turn(store: StateStore, paths: list[str]) -> bool:
    """Whether periodic work may be due for one of these parameters in the next step."""
    state = store.state
    if not has_value([state["counts"], state["step"]]):
        return not (NO_TURN in state and state[NO_TURN].size)
    counts, step = np.asarray(state["counts"]), state["step"].item()
    for path in paths:
        member = store.members[path]
        t = 1 + (step if member.rule.shared_step else int(counts[store.slots[path]]))
        if any(own.include(t) for own in reach_of(member.rule, member.info.shape).turns):
            return True
    return False


def plan(store: StateStore) -> None:
    """Leave word for the next step. Any change of the layout or of the counts takes it back."""
    if not has_value(store.state["counts"]):
        raise RuntimeError("call plan_step before the compiled function, and not inside it")
    editing.settle(store)
    if any(reach_of(own.rule, own.info.shape).turns for own in store.members.values()):
        if NO_TURN not in store.state:
            store.force_retrace()
        store.state[NO_TURN] = mx.zeros(int(not may_be_turn(store, [*store.members])), mx.bool_)
