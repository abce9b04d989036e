"""Between `optimizer.state` and the reference's states, for the whole and for one parameter."""

from dataclasses import replace

import mlx.core as mx

import refopt
from mlx_backend.contract.fields import copied_fields
from mlx_backend.kernels import device
from mlx_backend.kernels.dtypes import to_numpy
from mlx_backend.optimizers import checkpoints, loading, recording
from mlx_backend.optimizers.checkpoints import Part
from mlx_backend.state import editing, switching, tree_values
from mlx_backend.state.convert import fields_of, state_of
from mlx_backend.state.entries import MISSED_STEPS
from mlx_backend.state.members import Member
from mlx_backend.state.store import ParameterState
from refopt import RecordError


def whole_state(part: Part) -> refopt.OptimizerState:
    """The counters and every parameter's state, as views of the optimizer's memory."""
    return recording.checkpoints([part], None, False, None)[0].state


def parameter_state(part: Part, path: str) -> refopt.State:
    """One parameter's state, likewise."""
    store = part.stepper.store
    with device.entered(part.stepper.place):
        member = _member(part, path)
        fields = {name: to_numpy(a) for name, a in member.read(store[member.pack]).items()}
        steps = store.state["counts"][store.slots[member.info.path]].item()
    return state_of(member.rule, member.info.shape, steps, fields, tree_values.read(store))


def adopt_whole_state(part: Part, state: object) -> None:
    """Go on from this state. The parameters that it lacks start afresh."""
    if not isinstance(state, refopt.OptimizerState):
        raise RecordError(f"it holds {type(state).__name__}, not OptimizerState")
    present = recording.checkpoints([part], None, False, None)[0]
    if unknown := sorted(state.parameters.keys() - present.slots.keys()):
        raise RecordError(_no_state(unknown[0]))
    slots = {path: present.slots[path] for path in state.parameters}
    own = {key: v for key, v in present.own_state.items() if key != switching.SWITCHED_OFF}
    try:
        saved = replace(present, state=state, slots=slots, own_state=own)
    except (TypeError, ValueError) as error:
        raise RecordError(str(error)) from None
    del present  # it shows the old arrays, which the load frees
    loading.restore([part], [saved], None, keep=True)


def adopt_parameter_state(part: Part, path: str, state: object) -> None:
    """Give one parameter this state."""
    if not isinstance(state, refopt.State):
        raise RecordError(f"it holds {type(state).__name__}, not the state of one parameter")
    store = part.stepper.store
    with device.entered(part.stepper.place):
        member = _member(part, path)
        rule, info = member.rule, member.info
        checkpoints.check_fit(path, rule, info.shape, state)
        if unused := sorted(state.arrays().keys() - rule.blank_state(info.shape).arrays().keys()):
            raise RecordError(f"parameter {path!r}: this optimizer keeps no {unused[0]}")
        fields = copied_fields(fields_of(state), info.dtype == "float64")
        new = ParameterState(info, member.cohort, None, fields)
        count = {MISSED_STEPS: store.state["step"].astype(mx.int64) - state.step}
        editing.write(store, {info.path: count}, {info.path: new}, counts=True)
        switching.forget(store, [info.path])
        if shared := tree_values.among([state]):
            tree_values.write(store, tree_values.read(store) | shared)


def _member(part: Part, path: str) -> Member:
    store = part.stepper.store
    editing.settle(store)
    if (member := store.members.get(store.holders.get(path, path))) is None:
        raise RecordError(_no_state(path))
    if member.info.partial:
        raise RecordError(f"other ranks hold a part of {path!r}: take the whole state's item")
    return member


def _no_state(path: str) -> str:
    return (
        f"the optimizer has no state for a parameter {path!r}. If the model has that one, call "
        "`init` first"
    )
