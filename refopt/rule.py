"""The base of all rules: the settings that they share, and the methods that a rule can define."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

import numpy as np

from refopt import stepping, storage
from refopt.arrays import Array, Kind, Shape
from refopt.configuration import Configuration
from refopt.state import ADD_ON_ARRAYS, State
from refopt.stepping import Totals
from refopt.validation import DecayRate, NonNegative, Range, Share, choose

S = TypeVar("S", bound=State)


@dataclass(frozen=True)
class Rule(Configuration, Generic[S]):
    """An update rule: a pure `init` and a pure `step`.

    A subclass writes both for float64 arrays. `refopt.stepping` wraps them, so that arguments
    are checked and widened on the way in, and results are rounded as `refopt.storage` says.

    A complex parameter steps as pairs of reals, as in PyTorch: its gradient is ∂L/∂re + i · ∂L/∂im,
    and its moments have one more axis, of length 2.

    Args:
        learning_rate: lr in the equations.
        state_dtype: "bfloat16" or "int8" stores the moments in that, rounded stochastically.
        rounding: What becomes of the bits that do not fit a 16-bit parameter. "residual" keeps
            them in the state, and "stochastic" rounds up or down without bias.
        shared_step: In an optimizer over a tree, take t from the optimizer's one counter
            instead of counting for each parameter.
        maximize: Climb the gradient instead of descending it.
        cautious: Move no element uphill. "rescaled" also lengthens the other elements' moves to
            make up for it, as the paper does. `refopt.add_ons` has the equations of these four.
        cautious_decay: Apply no weight decay to an element that is moving away from zero.
        lookahead: (k, alpha). After every k steps, keep only the share alpha of their way.
        ema: The decay of a moving average of the parameter, for `evaluation_parameters`.
        dialect: The name given to `like`. It is only a label.
    """

    learning_rate: NonNegative = 1e-3
    _: KW_ONLY
    state_dtype: Literal["float32", "bfloat16", "int8"] | None = None
    rounding: Literal["residual", "stochastic"] = "residual"
    shared_step: bool = False
    maximize: bool = False
    cautious: Literal[False, True, "rescaled"] = False
    cautious_decay: bool = False
    lookahead: tuple[Annotated[float, Range(1, 2**24)], Share] | None = None
    ema: DecayRate | None = None
    dialect: str | None = field(default=None, compare=False)

    # A promise that `step` treats each element, or each point of a manifold, on its own. It lets
    # the reference take row-sparse gradients and complex parameters. The backend does not read it.
    POINTWISE: ClassVar[bool] = False
    # Whether the rate only starts the state, so that a schedule for it would be ignored.
    READS_RATE_ONCE: ClassVar[bool] = False
    # False for a rule that a user has written for the backend alone, and that has no `step`.
    HAS_TWIN: ClassVar[bool] = True
    # Arrays of the parameter's shape that a state may have or lack whatever the settings are.
    OPTIONAL_ARRAYS: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, checked in (("init", stepping.checked_init), ("step", stepping.checked_step)):
            if name in vars(cls):
                setattr(cls, name, stepping.wrapped(checked, vars(cls)[name]))
        if "step" in vars(cls) and "POINTWISE" not in vars(cls):
            cls.POINTWISE = False  # the promise of a base class was for another step

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        if self.narrow_state and (self.coupled_axes or not self._has_moments_to_narrow()):
            raise ValueError(f"{name}: state_dtype={self.state_dtype!r} needs elementwise moments")
        if self.lookahead and self.lookahead[0] % 1:
            raise ValueError(f"{name}: lookahead[0] must be a whole number of steps")
        if self.cautious_decay and not hasattr(self, "weight_decay"):
            raise ValueError(f"{name} has no weight decay, so cautious_decay would do nothing")
        for setting in ("cautious", "cautious_decay", "lookahead") if self.is_constrained else ():
            if getattr(self, setting):
                raise ValueError(f"{name}: {setting} would take the points off their manifold")

    def _has_moments_to_narrow(self) -> bool:
        blank = self.blank_state(shape := (4, 6))
        has_none = blank.arrays().keys() <= set(ADD_ON_ARRAYS)  # but may get some, as SGD does
        return has_none or bool(storage.narrowable(blank, shape))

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

    def measure(self, x: Array, g: Array, state: S) -> dict[str, Array]:
        """For a rule with TreeValues: terms to be summed over all elements of all parameters."""
        raise NotImplementedError

    def combine(self, totals: Totals, state: S) -> S:
        """The state with new TreeValues, from those sums and the old ones. `step` comes next."""
        raise NotImplementedError

    def point_to_evaluate(self, x: Array, state: S) -> Array:
        """The rule's result so far, if that is not the parameter that it trains."""
        return x

    def evaluation_parameters(self, x: Array, state: S) -> Array:
        """The value to evaluate or to ship in place of x, in the dtype of x.

        It is the first that there is of: the `ema`, a point of the rule's own, Lookahead's slow
        weights, and x.
        """
        return stepping.checked_evaluation(self, x, state)

    def projected(self, x: Array) -> Array:
        """A valid value of the parameter near x, for a rule that `is_constrained`."""
        return x

    @property
    def coupled_axes(self) -> int:
        """How many of the last axes make up one point of a manifold."""
        return 0

    @property
    def is_constrained(self) -> bool:
        """Whether some values are not allowed for a parameter."""
        return self.coupled_axes > 0

    @property
    def elementwise(self) -> bool:
        """Whether each element is updated on its own."""
        return self.works_by_row((1,))

    @property
    def narrow_state(self) -> bool:
        """Whether moments are stored in fewer than 32 bits."""
        return self.state_dtype in ("bfloat16", "int8")

    def works_by_row(self, shape: Shape) -> bool:
        """Whether the rows of a parameter of this shape step independently of each other."""
        return self.POINTWISE and self.cautious != "rescaled" and len(shape) > self.coupled_axes

    @classmethod
    def check_rate_may_change(cls, consequence: str) -> None:
        """Raise if the rule `READS_RATE_ONCE`."""
        if cls.READS_RATE_ONCE:
            raise ValueError(
                f"{cls.__name__} reads the rate only to start its state, so {consequence}. "
                "Another rule's rate can vary if either is in a Group with its own learning_rate"
            )

    def check_parameter(self, shape: Shape, dtype: str) -> None:
        """Raise if the rule cannot update a parameter of this shape and dtype."""

    def check_start(self, x: Array) -> None:
        """Raise if the rule cannot start from these values."""

    def check_row_gradient(self, shape: Shape, works_by_row: bool) -> None:
        """Raise if a parameter of this shape cannot take a RowGradient."""
        name, blank = type(self).__name__, self.blank_state(shape)
        if not works_by_row:
            raise ValueError(f"{name} ties these rows together: no RowGradient")
        for array, value in blank.arrays().items():
            if blank.kinds()[array] is Kind.WEIGHTS or value.shape[:1] != shape[:1]:
                raise ValueError(f"{name}: {array} must see every row's step: no RowGradient")
        if self.state_dtype == "int8":
            raise ValueError("blocks of int8 state span rows, so they take no RowGradient")

    def blank_state(self, shape: Shape) -> S:
        """The first state for a shape, in float64. It tells each array's name and shape.

        What depends on the parameter or on the rate is NaN. In any state, a NaN in such an array
        means that it has not started, and the next step starts it.
        """
        return stepping.blank_state_of(self, shape)

    def check_state(self, shape: Shape, state: State) -> None:
        """Raise unless this rule, with its switches, keeps such a state for such a parameter."""
        blank = self.blank_state(shape)
        if type(state) is not type(blank):
            raise TypeError(
                f"{type(self).__name__} needs {type(blank).__name__}, got {type(state).__name__}"
            )
        needed, found = ({k: m.shape for k, m in s.arrays().items()} for s in (blank, state))
        optional = dict.fromkeys(self.OPTIONAL_ARRAYS + ADD_ON_ARRAYS, shape)
        if optional | needed != optional | found:
            raise ValueError(f"the state holds {found}, but {type(self).__name__} needs {needed}")
        residual = state.residual
        if residual is not None and (residual.shape != shape or residual.dtype != np.int16):
            raise ValueError(f"the state's residual must be int16 of shape {shape}")
