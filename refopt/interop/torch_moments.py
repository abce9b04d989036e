"""One parameter's state to and from its entry in the `state` of a PyTorch optimizer."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refopt import storage
from refopt.arrays import FLOATS, Array, Shape
from refopt.checkpoint import Slot
from refopt.interop.torch_settings import TORCH_MOMENTS
from refopt.records.items import RecordError
from refopt.rule import ADD_ON_ARRAYS, Rule
from refopt.rules.muon import Muon
from refopt.rules.sgd import SGD
from refopt.state import State
from refopt.stepping import unstarted

Entry = Mapping[str, Any]

# These count no steps there. That one has a buffer shows that its first step is over.
UNCOUNTED = (SGD, Muon)
PARTS = {"complex64": "float32", "complex128": "float64"}


def dtypes_in(entries: Iterable[Entry]) -> set[str]:
    """The dtypes of the moments. For a complex one, that of its parts."""
    names = {_dtype(moment) for entry in entries for moment in _moments(entry).values()}
    return {PARTS.get(name, name) for name in names}


def shape_of(number: Any, entry: Entry) -> Shape | None:
    """The shape of the parameter, as its moments tell it. Adafactor's each span one axis less."""
    shapes = {name: tuple(moment.shape) for name, moment in _moments(entry).items()}
    try:
        return np.broadcast_shapes(*shapes.values()) if shapes else None
    except ValueError:
        raise RecordError(f"the moments of parameter {number} differ in shape: {shapes}") from None


def read(path: str, rule: Rule[Any], entry: Entry) -> tuple[Slot, State] | None:
    """A parameter's slot and state, if it has any. Complex moments become pairs of reals."""
    moments = {name: _as_array(moment) for name, moment in _moments(entry).items()}
    counts = not isinstance(rule, UNCOUNTED)
    if not entry or not (moments or counts):
        return None
    shape = shape_of(repr(path), moments) or ()
    blank = rule.blank_state(shape)
    names = {TORCH_MOMENTS.get(name, name): name for name in blank.arrays()}
    found = {name: moment.shape for name, moment in moments.items()}
    needed = {theirs: getattr(blank, ours).shape for theirs, ours in names.items()}
    if found != needed:
        raise RecordError(
            f"parameter {path!r} has the state {found}, "
            f"but this {type(rule).__name__} needs {needed}"
        )
    if counts and "step" not in entry:
        raise RecordError(f"parameter {path!r} has moments, but no step")
    step = float(entry.get("step", 1))
    if step < 0 or not step.is_integer():
        raise RecordError(f"parameter {path!r} has the step {step}, which is no count")
    # A parameter's own numbers, such as ASGD's eta, need not have its dtype there.
    dtype: Any = next(m.dtype.name for k, m in moments.items() if k not in _scalar_names(rule))
    arrays = {names[name]: m.astype(dtype, copy=False) for name, m in moments.items()}
    return Slot(shape, dtype), replace(blank, step=int(step), **arrays)


def written(path: str, kind: type[Rule[Any]], slot: Slot, state: State, x: Any) -> Entry:
    """The entry, which may be empty. `x` is the parameter, or None if that is not at hand."""
    is_complex = x is not None and _dtype(x) in PARTS
    if x is not None and (shape := (*x.shape, *[2] * is_complex)) != slot.shape:
        raise RecordError(f"parameter {path!r} needs moments of shape {shape}, not {slot.shape}")
    if kind is Muon and (len(slot.shape) != 2 or is_complex):
        raise RecordError(f"PyTorch's Muon takes only real matrices, which {path!r} is not")
    if not state.step and (kind in UNCOUNTED or unstarted(kind().blank_state(slot.shape))):
        return {}
    import torch

    entry = {"step": torch.tensor(float(state.step))}
    for name, moment in state.arrays().items():
        if name in ADD_ON_ARRAYS:  # left from a setting that has been switched off
            continue
        dtype = torch.float64 if slot.dtype == "float64" else torch.float32
        tensor = torch.tensor(storage.decode(moment), dtype=dtype)
        entry[TORCH_MOMENTS.get(name, name)] = (
            torch.view_as_complex(tensor) if is_complex and tensor.ndim else tensor
        )
    return entry


def _moments(entry: Entry) -> dict[str, Any]:
    moments = {name: value for name, value in entry.items() if name != "step"}
    for name, moment in moments.items():
        if _dtype(moment) not in (*FLOATS, *PARTS):
            raise RecordError(f"the state has {name!r}, which is no tensor of floats")
    return moments


def _dtype(tensor: Any) -> str:
    return str(getattr(tensor, "dtype", None)).rpartition(".")[2]


def _as_array(tensor: Any) -> Array:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu().to_dense()  # SGD's buffer is sparse if the gradients are
        tensor = (tensor.float() if tensor.element_size() == 2 else tensor).numpy()
    array = np.asarray(tensor)
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array.copy()


def _scalar_names(rule: Any) -> set[str]:
    """The state's numbers that belong to a whole parameter."""
    return {name for name, array in rule.blank_state((2, 2)).arrays().items() if not array.ndim}
