"""What a rule ties together, as the trace of its step shows. No rule has to declare it.

A rule is written for one parameter. Only if its trace proves that it cannot tell one element's
place from another's, or one shape from another, may it be given parameters that are cut or joined.
"""

import functools
import math
from typing import Any, NamedTuple

import mlx.core as mx

import refopt
from mlx_backend.contract import add_ons
from mlx_backend.contract.moments import Moments, Turns
from mlx_backend.contract.numbers import Numbers, placeholder_vector, tree_value_names
from mlx_backend.contract.switches import Switches
from mlx_backend.contract.update import Coefficients, update_of
from mlx_backend.kernels.tracing import Trace, trace_of
from refopt.arrays import Kind, Shape
from refopt.stepping import unstarted

# With these, a step that reads the rank or the size of its parameter gives different traces.
SAMPLE: Shape = (3, 5)
OTHER_SHAPES: tuple[Shape, ...] = ((), (7,), (2, 3, 5), (2, 3, 5, 7), (1 << 15, 1 << 16))


class Reach(NamedTuple):
    """What the step of a parameter of some shape does.

    Attributes:
        elementwise: Whether it treats each element on its own, and as it would in any shape.
        has_scalars: Whether the state has numbers that belong to the parameter as a whole.
        turns: Those of its periodic work.
        terms: The names of its sums over the whole tree.
    """

    elementwise: bool
    has_scalars: bool = False
    turns: frozenset[Turns] = frozenset()
    terms: tuple[str, ...] = ()


def works_by_row(rule: refopt.Rule[Any], shape: Shape) -> bool:
    """Whether the rows of a parameter of this shape step independently of each other."""
    is_pointwise = rule.coupled_axes > 0 or reach_of(rule, shape).elementwise
    return is_pointwise and len(shape) > rule.coupled_axes


@functools.lru_cache(maxsize=4096)
def reach_of(rule: refopt.Rule[Any], shape: Shape) -> Reach:
    """The reach of a rule with its numbers."""
    return reach(Switches.of(rule, refopt.Clipping()), shape)


@functools.lru_cache(maxsize=4096)
def reach(switches: Switches, shape: Shape) -> Reach:
    """The reach of all rules with these switches. On a manifold, it is that of one point."""
    if switches.rule.coupled_axes:
        return Reach(False)
    shape = shape if math.prod(shape) else SAMPLE
    trace, state, terms = _traced(switches, shape, _field_shapes(switches, shape))
    if trace.draws_random_numbers:
        raise TypeError(
            f"{type(switches.rule).__name__} draws random numbers, which a compiled step would "
            "repeat. Add noise to the gradients before the step"
        )
    _check_starts(switches, shape)
    elementwise = trace.formulas is not None and trace.formulas == _in_any_shape(switches)
    has_scalars = elementwise and () in _field_shapes(switches, SAMPLE).values()
    return Reach(elementwise, has_scalars, frozenset(state.turns), terms)


@functools.lru_cache(maxsize=4096)
def can_be_given(switches: Switches, shape: Shape) -> bool:
    """Whether an elementwise rule still computes the same if it is given arrays of this shape."""
    return _formulas(switches, shape) == _in_any_shape(switches)


@functools.lru_cache(maxsize=512)
def _in_any_shape(switches: Switches) -> Any:
    """The formulas of the step, if they are elementwise and the same in all shapes."""
    formulas = _formulas(switches, SAMPLE)
    is_alike = formulas and all(_formulas(switches, shape) == formulas for shape in OTHER_SHAPES)
    return formulas if is_alike else None


def _formulas(switches: Switches, shape: Shape) -> Any:
    try:
        fields = _field_shapes(switches, SAMPLE)
        own = {name: shape if sample else () for name, sample in fields.items()}
        is_uniform = set(fields.values()) <= {SAMPLE, ()}
        return _traced(switches, shape, own)[0].formulas if is_uniform else None
    except Exception:  # a rule need not take shapes that no parameter has
        return None


def _check_starts(switches: Switches, shape: Shape) -> None:
    rule, blank = switches.rule, switches.example.blank_state(shape)
    if exact := set(unstarted(blank)).difference(blank.names_of(Kind.WEIGHTS)):
        coef = Coefficients(**dict.fromkeys(_coefficient_names(switches), mx.array(1.0)))
        if unknown := exact.difference(update_of(type(rule)).start(rule, coef, mx.zeros(shape))):
            raise TypeError(
                f"{type(rule).__name__}: {unknown.pop()} starts from the parameter or the rate, "
                "so the rule on MLX must start it too"
            )


def _field_shapes(switches: Switches, shape: Shape) -> dict[str, Shape]:
    blank = switches.example.blank_state(shape)
    return {k: a.shape for k, a in blank.arrays().items() if k not in blank.tree_values()}


def _traced(
    switches: Switches, shape: Shape, fields: dict[str, Shape]
) -> tuple[Trace, Moments, tuple[str, ...]]:
    names, seen = _coefficient_names(switches), []

    def step(x: mx.array, g: mx.array, t: mx.array, *others: mx.array) -> list[mx.array]:
        coef = Coefficients(**dict(zip(names, others, strict=False)))
        state = Moments(shape, dict(zip(fields, others[len(names) :], strict=True)), t, None)
        sums = tree_value_names(type(switches.rule))
        terms = add_ons.terms(switches, coef, x, g, state.fork()) if sums else {}
        new = add_ons.updated(switches, coef, x, g, state)
        if not isinstance(new, mx.array) or new.shape != shape:
            found = f"shape {new.shape}" if isinstance(new, mx.array) else type(new).__name__
            raise ValueError(f"the step must return a parameter of shape {shape}, got {found}")
        seen.append((state, terms))
        return [new, *(state[name] for name in fields), *terms.values()]

    inputs = [mx.zeros(shape), mx.zeros(shape), mx.array(1, mx.uint64)]
    inputs += [mx.zeros(own) for own in (*[()] * len(names), *fields.values())]
    trace, (state, terms) = trace_of(step, inputs), seen[0]
    # A term of another shape counts once for each parameter, so it is no work on elements.
    is_elementwise = trace.formulas and all(term.shape == shape for term in terms.values())
    trace = trace._replace(formulas=[trace.formulas, list(terms)] if is_elementwise else None)
    return trace, state, tuple(terms)


@functools.lru_cache(maxsize=512)
def _coefficient_names(switches: Switches) -> list[str]:
    kind = type(switches.rule)
    numbers = Numbers(kind, placeholder_vector(kind))
    return list(add_ons.coefficients(switches.rule, numbers, mx.array(1.0), mx.array(1.0)))
