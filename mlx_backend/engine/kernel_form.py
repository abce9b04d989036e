"""A step as one generated kernel, for the members of a pack or for the rows of a RowGradient.

A member's tag is the slot of its step count, or −1 if it has no gradient and must stay as it is.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_backend.contract.fields import field_layout, stored_fields
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import places, tree_value_names, vector_of, with_appended
from mlx_backend.contract.reach import can_be_given
from mlx_backend.contract.step import coefficients, is_taken, measured, stepped
from mlx_backend.contract.switches import Switches
from mlx_backend.contract.update import Coefficients
from mlx_backend.kernels.dtypes import dtype_name
from mlx_backend.kernels.generator.kernel import (
    ELEMENTWISE_WIDTH,
    Arrays,
    Inputs,
    Kernel,
    Operand,
    Position,
    Role,
)
from mlx_backend.kernels.generator.program import traced_rows
from mlx_backend.kernels.launchers.launcher import SHORTEST_IN_DEVICE_MEMORY
from mlx_backend.state.packing import WIDEST_POINT, steps_by_rows
from refopt import LearnedCurvature
from refopt.arrays import Shape
from refopt.narrow import BLOCK

FIELD = "state_"  # in front of a field's name, so that no rule's name collides with an input's
SUM = "sum_"  # likewise for a term's


def step_kernel(
    switches: Switches, shape: Shape, x: mx.Dtype, g: mx.Dtype, sparse: bool
) -> Kernel | None:
    """The kernel for parameters like this one, or None if their step is no work on short rows."""
    rule = switches.rule
    if not steps_by_rows(switches.example, shape) or mx.float64 in (x, g):
        return None
    if rule.coupled_axes or sparse:
        width = shape[-1] if rule.coupled_axes else math.prod(shape[1:])
    else:
        width = BLOCK if rule.state_dtype == "int8" else ELEMENTWISE_WIDTH
    is_blind = rule.coupled_axes or can_be_given(switches, (traced_rows(width), width))
    return _kernel(switches, width, x, g, sparse) if is_blind and width <= WIDEST_POINT else None


@functools.lru_cache(maxsize=512)
def _kernel(switches: Switches, width: int, x: mx.Dtype, g: mx.Dtype, sparse: bool) -> Kernel:
    def of_parameter(role: Role, dtype: mx.Dtype) -> Operand:
        entry = (1,) if role is Role.PER_ROW else (width,)
        return Operand(Role.TABLE, dtype, entry) if sparse else Operand(role, dtype)

    rule, clipping = switches.rule, switches.clipping
    operands = {
        "x": of_parameter(Role.SEPARATE, x),
        "g": Operand(Role.SEPARATE, g),
        "numbers": Operand(Role.TABLE, mx.float32, ()),
        "learning_rate": Operand(Role.TABLE, mx.float32),
    }
    if rule.shared_step:
        operands["step"] = Operand(Role.TABLE, mx.uint64)
    else:
        operands["counts"] = Operand(Role.TABLE, mx.uint64, ())
    if clipping.skips or clipping.max_grad_norm:
        operands["grad_norm"] = Operand(Role.TABLE, mx.float32)
    if clipping.max_tensor_norm:
        operands["tensor_norms"] = Operand(Role.TABLE, mx.float32, ())
    for name, (shape, dtype) in field_layout(switches.example, (width,), dtype_name(x)).items():
        role = Role.PACKED if shape == (width,) else Role.PER_ROW if shape else Role.PER_MEMBER
        operands[FIELD + name] = of_parameter(role, dtype)
    if sparse:
        operands["indices"] = operands["ranks"] = Operand(Role.PER_ROW, mx.int32)
        operands["usable"] = Operand(Role.TABLE, mx.bool_)
    kernel: Kernel = Kernel(
        type(rule).__name__,
        functools.partial(_step_rows, switches, operands, stepped),
        operands,
        width,
        lambda rng, shapes: _example(switches, kernel, rng, shapes),
        whole_rows=sparse or bool(rule.coupled_axes),
    )
    return kernel


@functools.lru_cache(maxsize=512)
def measuring_kernel(switches: Switches, step: Kernel) -> Kernel:
    """The kernel that reads what this step does, and sums each row's terms for the whole tree."""

    def sums(inputs: Arrays, at: Position) -> Arrays:
        terms = _step_rows(switches, step.operands, measured, inputs, at)
        del terms["x"]
        return {SUM + k.removeprefix(FIELD): a.sum(-1, keepdims=True) for k, a in terms.items()}

    return dataclasses.replace(step, name=f"{step.name}_sums", function=sums)


def _step_rows(
    switches: Switches,
    operands: Mapping[str, Operand],
    act: Callable[..., Any],
    inputs: Arrays,
    at: Position,
) -> Arrays:
    own = {name: array for name, array in inputs.items() if name == "x" or name.startswith(FIELD)}
    width, index, accepted = inputs["g"].shape[-1], at.element, at.tag >= 0
    if "indices" in inputs:
        rows = inputs["indices"].squeeze(-1)
        own = {k: _by_rows(table, operands[k].entry)[rows] for k, table in own.items()}
        index = (inputs["ranks"] * width + mx.arange(width)).astype(mx.uint32)
        accepted = accepted & inputs["usable"]
    if switches.clipping.skips:
        measured = inputs["numbers"], inputs["grad_norm"]
        accepted = accepted & is_taken(switches.rule, switches.clipping, *measured)
    t = 1 + (inputs["step"] if "step" in inputs else inputs["counts"][mx.maximum(at.tag, 0)])
    scalars = inputs["numbers"], inputs["learning_rate"], t, inputs.get("grad_norm")
    x = own.pop("x")
    x, fields = act(
        switches,
        Coefficients(**coefficients(switches, *scalars)),
        Moments((width,), {name.removeprefix(FIELD): a for name, a in own.items()}, t, index),
        x,
        inputs["g"],
        inputs["tensor_norms"][at.member] if "tensor_norms" in inputs else None,
        accepted,
    )
    return {"x": x} | {FIELD + name: array for name, array in fields.items()}


def _by_rows(table: mx.array, row: Any) -> mx.array:
    return table if table.shape[1:] == row else table.reshape(-1, *row)


def _example(
    switches: Switches, kernel: Kernel, rng: np.random.Generator, shapes: list[Shape]
) -> Inputs:
    """Hyperparameters so large that every term shows, and the state that one such step leaves."""
    rule: Any = switches.example
    manifold: Any = getattr(rule, "manifold", None)
    if is_learned := isinstance(manifold, LearnedCurvature):
        manifold = manifold.hyperbolic.with_curvature(0.6)
    dtypes = {name: operand.dtype for name, operand in kernel.operands.items()}

    def normal(shape: Shape) -> Any:
        return rng.standard_normal(shape) / math.sqrt(shape[-1] if rule.coupled_axes else 1)

    def start(shape: Shape) -> Any:
        if rule.coupled_axes:
            return manifold.random(shape, rng)
        return rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape)

    kind, sparse = type(rule), "indices" in dtypes
    values = {name: rng.uniform(0.3, 0.7, len(own)).squeeze() for name, own in places(kind).items()}
    blanks = [stored_fields(rule, shape, dtype_name(dtypes["x"]), {}) for shape in shapes]
    rows = sum(shape[0] for shape in shapes) if sparse else 0
    given: dict[str, Any] = {
        "x": [start(shape) for shape in shapes],
        "g": [normal(shape) for shape in shapes],
        "numbers": vector_of(kind, {name: value.tolist() for name, value in values.items()}),
        "learning_rate": 0.5,
        "step": 2,
        "counts": rng.integers(1, 5, len(shapes) + SHORTEST_IN_DEVICE_MEMORY),  # as in most models
        "grad_norm": 0.9,
        "tensor_norms": rng.uniform(0.7, 1.4, len(shapes)),
        "indices": np.arange(rows)[::-1].copy(),
        "ranks": np.arange(rows),
        "usable": True,
    }
    if is_learned:
        given["numbers"] = with_appended(given["numbers"], mx.array(manifold.curvature))
    elif shared := tree_value_names(kind):
        given["numbers"] = with_appended(
            given["numbers"], mx.array(rng.uniform(0.3, 0.7, len(shared)))
        )
    given |= {FIELD + k: mx.concatenate([own[k].flatten() for own in blanks]) for k in blanks[0]}
    inputs: Inputs = {
        name: [mx.array(a).astype(dtype) for a in given[name]]
        if isinstance(given[name], list)
        else mx.array(given[name]).astype(dtype)
        for name, dtype in dtypes.items()
    }
    if sparse:
        inputs["x"] = mx.concatenate(inputs["x"])
    after = kernel.as_graph(shapes, inputs, mx.arange(len(shapes)))
    return inputs | {name: array for name, array in after.items() if name != "x"}
