"""Checks on parameters and gradients, made before anything changes."""

from typing import Any

import mlx.core as mx

import refopt
from mlx_backend.contract.reach import reach_of, works_by_row
from mlx_backend.engine.curvatures import manifold_among
from mlx_backend.kernels.dtypes import dtype_name
from mlx_backend.kernels.pairs_of_reals import as_complex
from mlx_backend.kernels.workarounds import try_eval
from mlx_backend.state.packing import ParameterInfo
from refopt.arrays import FLOATS
from refopt.rows import check_rows
from refopt.rules.riemannian import RiemannianRule
from refopt.stepping import check_gradient_shape
from refopt.trees import Tree


def check_floats(what: str, array: Any) -> None:
    """Raise unless this is an MLX array of floats."""
    if not isinstance(array, mx.array):
        raise TypeError(f"{what} must be an mx.array, got {type(array).__name__}")
    if dtype_name(array.dtype) not in FLOATS:
        raise TypeError(f"{what} has dtype {dtype_name(array.dtype)}; expected floats")


def check_gradient(x: mx.array, g: Any) -> None:
    """Raise unless g, dense or as (indices, values), is a gradient for x."""
    if not isinstance(g, tuple):
        check_floats("the gradient", g)
        check_gradient_shape(x.shape, g.shape)
        return
    indices, values = g
    check_floats("the gradient", values)
    integers = isinstance(indices, mx.array) and mx.issubdtype(indices.dtype, mx.integer)
    check_rows(x.shape, indices.shape if integers else (), values.shape, integers)


def refuse_idle_groups(settings: refopt.Optimizer, leaves: dict[str, Any]) -> None:
    """Raise for a group of whose parameters every one goes to an earlier group."""
    arrays = [(path, x) for path, x in leaves.items() if isinstance(x, mx.array)]
    for number, group in list(enumerate(settings.groups))[1:]:
        taken_by = {settings.group_of(path, x) for path, x in arrays if group.matches(path, x)}
        if taken_by and number not in taken_by:
            raise ValueError(
                f"group {number} gets no parameter, since earlier groups take all that it matches"
            )


def is_as_known(known: ParameterInfo | None, x: Any, g: Any) -> bool:
    """A quick way to tell that `examine` would find nothing new in a dense gradient."""
    if not known or known.partial or type(x) is not mx.array or type(g) is not mx.array:
        return False
    dtype = getattr(mx, known.dtype)
    return x.shape == g.shape == known.shape and x.dtype == dtype and g.dtype in (dtype, mx.float32)


def examine(
    settings: refopt.Optimizer,
    known: ParameterInfo | None,
    path: str,
    x: Any,
    g: Any,
    is_paired: bool,
    parameters: Tree,
) -> tuple[ParameterInfo, mx.array]:
    """Check a parameter and its gradient. Returns its place in the layout and its value to use.

    Where values cannot be read, a starting point off its manifold is projected and not refused.
    """
    check_floats("the parameter", x)
    if known and known.shape != x.shape:
        stateful = settings.rule_for(path, known.group)[0].blank_state(known.shape).arrays()
        if stateful and g is not None:
            raise ValueError(
                f"it has shape {x.shape}, but its state is for {known.shape}. "
                "`init` starts it afresh"
            )
        known = None
    group = known.group if known else settings.group_of(path, as_complex(x) if is_paired else x)
    sparse = isinstance(g, tuple) or bool(known and known.sparse)
    info = ParameterInfo(path, x.shape, dtype_name(x.dtype), group, sparse)
    rule = settings.rule_for(path, group)[0]
    rule.check_parameter(x.shape, info.dtype)
    reach_of(rule, x.shape)  # it runs the rule, whose errors should name this parameter
    if g is not None:
        check_gradient(x, g)
    if isinstance(g, tuple):
        rule.check_row_gradient(x.shape, works_by_row(rule, x.shape))
    if not known and x.size and isinstance(rule, RiemannianRule) and rule.coupled_axes:
        x = _on_manifold(rule.manifold, x, parameters)
    return info, x


def _on_manifold(spec: refopt.Manifold, x: mx.array, parameters: Tree) -> mx.array:
    if (manifold := manifold_among(spec, parameters)) is None:
        return x
    inside = manifold.contains(x)
    if try_eval(outside := (~inside).sum()):
        spec.refuse_outside(int(outside))
        return x
    return mx.where(inside.reshape(inside.shape + (1,) * spec.POINT_AXES), x, manifold.project(x))
