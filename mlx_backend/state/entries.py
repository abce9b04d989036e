"""One parameter's state as `optimizer.state` shows it: a dict of arrays, under MLX's names.

Beside the moments there are extras, which `mlx.optimizers` carries along and ignores. Each appears
only where it says something that the moments do not.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

import refopt
from mlx_backend.contract.fields import RESIDUAL, TOP, Fields, decoded
from mlx_backend.contract.numbers import tree_value_names
from mlx_backend.kernels.dtypes import dtype_name, widened
from mlx_backend.kernels.pairs_of_reals import as_complex, as_pairs
from mlx_backend.kernels.workarounds import try_eval
from mlx_backend.state.packing import ParameterInfo
from mlx_backend.state.store import group_of
from refopt.arrays import FLOATS, Shape
from refopt.registry import is_built_in, state_type

Entries = dict[str, mx.array]

MISSED_STEPS = "missed_steps"  # how many of the optimizer's steps the parameter did not take
COHORT = "cohort"  # parameters that joined later are packed, and so summed, on their own
DTYPE = "dtype"  # a zero in the parameter's dtype
SHAPE = "shape"
PARTIAL = "partial"  # present if other ranks hold the rest
EXTRAS = frozenset({RESIDUAL, MISSED_STEPS, COHORT, DTYPE, SHAPE, PARTIAL})

ROWS, COLUMNS = "exp_avg_sq_row", "exp_avg_sq_col"
MLX_NAMES = {"exp_avg": "m", "acc_delta": "u"}
MLX_NAMES |= dict.fromkeys(["velocity", "square_avg", "sum", "exp_avg_sq", "exp_inf"], "v")
ADAFACTOR_NAMES = {"variance": "exp_avg_sq", "row_var": ROWS, "col_var": COLUMNS}
UNUSED = "v"  # the zeros of a rule without moments, as MLX's SGD has them without momentum
READ_BY_MLX = frozenset([*MLX_NAMES.values(), *ADAFACTOR_NAMES.values(), "exp_avg"])
# With our own names and PyTorch's, so that a state under those is refused and not merely kept.
WELL_KNOWN_NAMES = READ_BY_MLX.union(
    MLX_NAMES, ADAFACTOR_NAMES, ["grad_avg", "max_exp_avg_sq", "momentum_buffer"]
)


@functools.lru_cache(maxsize=4096)
def shown_moments(rule: refopt.Rule[Any], shape: Shape) -> dict[str, tuple[str, Shape]]:
    """For each name that is shown, the moment behind it and the shape that it is shown in."""
    names, squeezed = MLX_NAMES if is_built_in(type(rule)) else {}, {}
    if isinstance(rule, refopt.Adafactor):
        names = ADAFACTOR_NAMES
        if rule.factored_axes(shape) == (-2, -1):
            squeezed = {"row_var": shape[:-1], "col_var": shape[:-2] + shape[-1:]}
    shown: dict[str, tuple[str, Shape]] = {}
    blank = rule.blank_state(shape)
    for name, moment in blank.arrays().items():
        theirs = names.get(name, name)
        if name not in blank.tree_values():
            shown[name if theirs in shown else theirs] = name, squeezed.get(name, moment.shape)
    return shown


def moment_names(settings: refopt.Optimizer) -> frozenset[str]:
    """The keys by which a dict is known to be a parameter's state, and not the user's own."""
    rules = [settings.rule, *(group.rule_beside(settings.rule) for group in settings.groups)]
    names = {name for rule in rules for name in state_type(type(rule)).kinds()}
    unused = {name for rule in rules for name in tree_value_names(type(rule))}
    unused |= {"ema"} if all(rule.ema is None for rule in rules) else set()
    return WELL_KNOWN_NAMES | (names - unused)


def entries_of(
    rule: refopt.Rule[Any], info: ParameterInfo, fields: Fields, is_complex: bool
) -> Entries:
    """The moments, and the extras that depend on this parameter alone."""
    if 0 in info.shape:
        return {}
    entries = {
        theirs: (decoded(fields, name, shape) if name + TOP in fields else fields[name]).reshape(
            shape
        )
        for theirs, (name, shape) in shown_moments(rule, info.shape).items()
    } or {UNUSED: mx.zeros(info.shape)}
    shape, dtype = _guessed_shape(entries), _guessed_dtype(entries)
    if is_complex:
        entries = {k: as_complex(widened(a)) if a.ndim else a for k, a in entries.items()}
    if RESIDUAL in fields:
        entries[RESIDUAL] = fields[RESIDUAL]
    if dtype != info.dtype and not is_complex:
        entries[DTYPE] = mx.array(0, getattr(mx, info.dtype))
    if shape != info.shape:
        entries[SHAPE] = mx.array(info.shape)
    if info.partial:
        entries[PARTIAL] = mx.array(True)
    return entries


def read_entries(
    settings: refopt.Optimizer, path: str, entries: Entries, known: ParameterInfo | None
) -> tuple[ParameterInfo, Fields]:
    """The inverse of `entries_of`. Raises RecordError if they are no state of this optimizer."""
    moments = {name: _real(array) for name, array in entries.items() if name not in EXTRAS}
    found = {name: array.shape for name, array in moments.items()}
    for name, array in moments.items():
        if dtype_name(array.dtype) not in FLOATS:
            raise refopt.RecordError(f"parameter {path!r}: {name!r} must hold floats")
    for info in _candidates(settings, path, entries, moments, known):
        rule = settings.rule_for(path, info.group)[0]
        shown = shown_moments(rule, info.shape)
        needed = {name: shape for name, (_, shape) in shown.items()} or {UNUSED: info.shape}
        if found == needed:
            blank = rule.blank_state(info.shape).arrays()
            fields = {ours: moments[k].reshape(blank[ours].shape) for k, (ours, _) in shown.items()}
            return info, fields | _residual(path, info, entries)
    raise refopt.RecordError(
        f"parameter {path!r} has the state {found}, but this {type(rule).__name__} needs {needed}"
    )


def groups_with_velocity(
    settings: refopt.Optimizer, edits: dict[str, Entries], known: dict[str, ParameterInfo]
) -> set[int | None]:
    """The groups in which these states, read under these settings, have a nonzero velocity."""
    groups = set()
    for path in filter(edits.get, edits):
        with contextlib.suppress(refopt.RecordError):
            info, fields = read_entries(settings, path, edits[path], known.get(path))
            velocity = fields.get("velocity")
            if velocity is not None and try_eval(velocity) and velocity.any():
                groups.add(info.group)
    return groups


def _real(array: mx.array) -> mx.array:
    return as_pairs(array) if array.dtype == mx.complex64 else array


def _candidates(
    settings: refopt.Optimizer,
    path: str,
    entries: Entries,
    moments: Entries,
    known: ParameterInfo | None,
) -> Iterator[ParameterInfo]:
    """What the parameter may be like, the likeliest first."""
    said = dtype_name(entries[DTYPE].dtype) if DTYPE in entries else None
    if said not in (None, *FLOATS):
        raise refopt.RecordError(f"parameter {path!r}: {DTYPE!r} must hold a float")
    if known:
        yield known._replace(dtype=said or known.dtype)
    shape: Any = _guessed_shape(moments)
    if SHAPE in entries and try_eval(entries[SHAPE]):
        shape = tuple(int(n) for n in entries[SHAPE].flatten())
    info = ParameterInfo(path, shape, said or _guessed_dtype(moments), None)
    x = next((moment for moment in entries.values() if moment.dtype == mx.complex64), None)
    yield info._replace(group=group_of(settings, info, x), partial=PARTIAL in entries)


def _residual(path: str, info: ParameterInfo, entries: Entries) -> Fields:
    if RESIDUAL not in entries:
        return {}
    if (entries[RESIDUAL].shape, entries[RESIDUAL].dtype) != (info.shape, mx.int16):
        raise refopt.RecordError(
            f"parameter {path!r}: {RESIDUAL!r} must be int16 of shape {info.shape}, or be left out"
        )
    return {RESIDUAL: entries[RESIDUAL]}


def _guessed_shape(moments: Entries) -> Shape:
    if ROWS in moments and COLUMNS in moments:
        return moments[ROWS].shape + moments[COLUMNS].shape[-1:]
    return max((moment.shape for moment in moments.values()), key=math.prod, default=())


def _guessed_dtype(moments: Entries) -> str:
    """`mlx.optimizers` keeps moments in their parameter's dtype."""
    return next((dtype_name(moment.dtype) for moment in moments.values()), "float32")
