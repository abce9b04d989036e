"""The base of all rules: everything around the arithmetic, so that rule files hold only that."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

import numpy as np

from refopt import storage
from refopt.arrays import Array, Shape, as_floats, as_pairs, filled, from_pairs
from refopt.configuration import Configuration
from refopt.rows import RowGradient, gradient_as_pairs, step_rows
from refopt.state import State
from refopt.validation import NonNegative, choose

S = TypeVar("S", bound=State)


@dataclass(frozen=True)
class Rule(Configuration, Generic[S]):
    """An update rule: a pure `init` and a pure `step`.

    A subclass writes both for float64 arrays. This class wraps them, so that arguments are
    checked and widened on the way in, and results are rounded as `refopt.storage` says.

    A complex parameter steps as pairs of reals, as in PyTorch: its gradient is ∂L/∂re + i · ∂L/∂im,
    and its moments have one more axis, of length 2.

    Args:
        learning_rate: lr in the equations.
        state_dtype: "bfloat16" or "int8" stores the moments in that, rounded stochastically.
        rounding: What becomes of the bits that do not fit a 16-bit parameter. "residual" keeps
            them in the state, and "stochastic" rounds up or down without bias.
        shared_step: In an optimizer over a tree, take t from the optimizer's one counter
            instead of counting for each parameter.
        dialect: The name given to `like`. It is only a label.
    """

    learning_rate: NonNegative = 1e-3
    _: KW_ONLY
    state_dtype: Literal["float32", "bfloat16", "int8"] | None = None
    rounding: Literal["residual", "stochastic"] = "residual"
    shared_step: bool = False
    dialect: str | None = field(default=None, compare=False)

    # Whether a step needs the whole tensor at once, as Muon's does.
    WHOLE_TENSOR: ClassVar[bool] = False
    # Moments of the parameter's shape that a state may have or lack whatever the settings are.
    OPTIONAL_MOMENTS: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, checked in (("init", checked_init), ("step", checked_step)):
            if name in vars(cls):
                setattr(cls, name, _wrapped(checked, vars(cls)[name]))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.narrow_state and not self.elementwise:
            raise ValueError(
                f"{type(self).__name__}: state_dtype={self.state_dtype!r} needs elementwise moments"
            )

    @classmethod
    def like(cls, dialect: str, /, *args: Any, **settings: Any) -> Self:
        """The rule with a library's switches and defaults. What you pass overrides them."""
        dialect = choose(f"dialect of {cls.__name__}", dialect, cls.DIALECTS)
        rule = super().like(dialect, *args, **settings)
        parts = {k: v for k, v in rule.settings().items() if isinstance(v, Configuration)}
        changed: dict[str, Any] = {name: part.in_dialect(dialect) for name, part in parts.items()}
        return replace(rule, dialect=dialect, **changed)

    def init(self, x: Array) -> S:
        """The state before the first step on the parameter x."""
        raise NotImplementedError

    def step(self, x: Array, g: Array, state: S) -> tuple[Array, S]:
        """The parameter and the state after one step with the gradient g. Inputs are kept."""
        raise NotImplementedError

    @property
    def coupled_axes(self) -> int:
        """How many of the last axes are tied together by a step, unless it is the whole tensor."""
        return 0

    @property
    def elementwise(self) -> bool:
        """Whether each element is updated on its own."""
        return not self.WHOLE_TENSOR and self.coupled_axes == 0

    @property
    def narrow_state(self) -> bool:
        """Whether moments are stored in fewer than 32 bits."""
        return self.state_dtype in ("bfloat16", "int8")

    def works_by_row(self, shape: Shape) -> bool:
        """Whether the rows of a parameter of this shape step independently of each other."""
        return not self.WHOLE_TENSOR and len(shape) > self.coupled_axes

    def check_parameter(self, shape: Shape, dtype: str) -> None:
        """Raise if the rule cannot update a parameter of this shape and dtype."""

    def check_complex(self) -> None:
        """Raise if the rule cannot update a complex parameter."""
        if not self.elementwise:
            raise TypeError(
                f"this {type(self).__name__} is not elementwise, so it takes no complex parameter"
            )

    def check_start(self, x: Array) -> None:
        """Raise if the rule cannot start from these values."""

    def check_row_gradient(self, shape: Shape) -> None:
        """Raise if a parameter of this shape cannot take a RowGradient."""
        if not self.works_by_row(shape):
            raise ValueError(f"{type(self).__name__} ties these rows together: no RowGradient")
        if self.state_dtype == "int8":
            raise ValueError("blocks of int8 state span rows, so they take no RowGradient")

    def blank_state(self, shape: Shape) -> S:
        """The first state for a shape, in float64. It tells each moment's name and shape."""
        return blank_state_of(self, shape)

    def check_state(self, shape: Shape, state: State) -> None:
        """Raise unless this rule, with its switches, keeps such a state for such a parameter."""
        blank = self.blank_state(shape)
        if type(state) is not type(blank):
            raise TypeError(
                f"{type(self).__name__} needs {type(blank).__name__}, got {type(state).__name__}"
            )
        needed, found = ({k: m.shape for k, m in s.moments().items()} for s in (blank, state))
        optional = dict.fromkeys(self.OPTIONAL_MOMENTS, shape)
        if optional | needed != optional | found:
            raise ValueError(f"the state holds {found}, but {type(self).__name__} needs {needed}")
        residual = state.residual
        if residual is not None and (residual.shape != shape or residual.dtype != np.int16):
            raise ValueError(f"the state's residual must be int16 of shape {shape}")


def rules() -> dict[str, type[Rule[Any]]]:
    """Every rule by name."""
    kinds = {name: kind for name, kind in Rule.TYPES.items() if issubclass(kind, Rule)}
    return {name: kind for name, kind in kinds.items() if kind.step is not Rule.step}


def rule_named(name: str) -> type[Rule[Any]]:
    """The rule of this name, in any case. A near miss gets a suggestion."""
    return rules()[choose("rule", name, rules())]


def check_gradient_shape(parameter: Shape, gradient: Shape) -> None:
    """Raise unless the shapes are equal: broadcasting a gradient hides mistakes."""
    if gradient != parameter:
        raise ValueError(f"the gradient has shape {gradient}, but the parameter has {parameter}")


@functools.lru_cache(maxsize=1024)
def blank_state_of(rule: Rule[S], shape: Shape) -> S:
    """See `Rule.blank_state`. Every step checks against it, so it is cached."""
    return inspect.unwrap(type(rule).init)(rule, filled(shape, 0.0))


def _wrapped(checked: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return checked(method, *args, **kwargs)

    return wrapper


def checked_init(init: Callable[..., S], rule: Rule[S], x: Array) -> S:
    """What happens around every rule's `init`."""
    if np.iscomplexobj(x):
        rule.check_complex()
        x = as_pairs(x)
    x = as_floats("the parameter", x)
    rule.check_parameter(x.shape, x.dtype.name)
    rule.check_start(x)
    wide = x.astype(np.float64)
    return storage.store(wide, init(rule, wide), x.dtype, rule.state_dtype, rule.rounding)[1]


def checked_step(
    step: Callable[..., Any], rule: Rule[S], x: Array, g: Any, state: S
) -> tuple[Array, S]:
    """What happens around every rule's `step`."""
    if np.iscomplexobj(x):
        return _complex_step(rule, x, g, state)
    x = as_floats("the parameter", x)
    rule.check_parameter(x.shape, x.dtype.name)
    rule.check_state(x.shape, state)
    # A moment that was switched on since the last step starts now.
    state = replace(state, **rule.blank_state(x.shape).moments() | state.moments())
    if isinstance(g, RowGradient):
        rule.check_row_gradient(x.shape)
        return step_rows(rule.step, x, g, state)
    g = as_floats("the gradient", g)
    check_gradient_shape(x.shape, g.shape)
    wide, state = storage.widen(x, state)
    if x.size:
        # An infinite element, as in an attention mask, counts as 0 and stays as it is.
        infinite = np.isinf(x) & (rule.coupled_axes == 0)
        new, state = step(rule, np.where(infinite, 0, wide), g.astype(np.float64), state)
        new = np.where(infinite, x, new)
    else:
        new, state = wide, replace(state, step=state.step + 1)
    return storage.store(new, state, x.dtype, rule.state_dtype, rule.rounding)


def _complex_step(rule: Rule[S], z: Array, g: Any, state: S) -> tuple[Array, S]:
    rule.check_complex()
    if isinstance(g, RowGradient):
        rule.check_row_gradient(np.shape(z))
    else:
        check_gradient_shape(np.shape(z), np.shape(g))
    pairs, state = rule.step(as_pairs(z), gradient_as_pairs(g), state)
    return from_pairs(pairs), state
