"""States in the form of `mlx.optimizers`."""

from functools import partial
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map, tree_unflatten

from mlx_backend.engine.stepper import Stepper
from mlx_backend.kernels.dtypes import from_numpy, to_numpy
from mlx_backend.kernels.workarounds import try_eval
from mlx_backend.optimizers.checkpoints import group_in, restoring
from mlx_backend.optimizers.hyperparameters import Hyperparameters
from mlx_backend.state.store import COUNTERS, read_states
from refopt import Checkpoint, RecordError, interop


def mlx_state(saved: Checkpoint) -> dict[str, Any]:
    """The state for the optimizer of the same name in `mlx.optimizers`."""
    flat = interop.to_mlx(saved)
    return tree_unflatten([(path, from_numpy(array)) for path, array in flat.items()])


def assign_state(hyperparameters: Hyperparameters, stepper: Stepper, state: dict[str, Any]) -> None:
    """Take over a `state`, ours or that of `mlx.optimizers`. Of the numbers, it brings the rate."""
    store, layout = stepper.store, state.get("layout")
    if not isinstance(layout, mx.array):
        arrays = tree_map(lambda a: to_numpy(mx.array(a)), state)
        saved = interop.from_mlx(arrays, hyperparameters.current())
        with store.transaction():
            store.rebuild(store.settings, [])
            restoring(hyperparameters, stepper, saved, None, keep=True)()
        store.state["learning_rate"] = mx.array(saved.optimizer.rule.learning_rate)
    elif try_eval(layout):
        states = read_states(state, store.settings, partial(group_in, store.settings))
        totals = {name: state[name] for name in (*COUNTERS, "learning_rate", "grad_norm")}
        store.rebuild(store.settings, states)
        store.state.update(totals)
    elif layout.shape == store.state["layout"].shape:
        store.state.update(tree_map(lambda a: a, state))
    else:
        raise RecordError("inside mx.compile, only this optimizer's latest state can be assigned")
